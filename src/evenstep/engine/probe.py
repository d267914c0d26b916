"""Finds out by trying how a user's loss or metric can be taken when the batch is split."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from evenstep.engine.joining import Joiner, keys_of, without_values
from evenstep.engine.losses import as_total
from evenstep.engine.passes import ForwardContext
from evenstep.engine.precision import map_tensors
from evenstep.engine.randomness import Computation
from evenstep.engine.snapshot import Snapshot
from evenstep.errors import UsageError
from evenstep.parallel.model import ParallelModel, SecondDerivativeError
from evenstep.protocols import MicroBatch, Total

Examples = Callable[..., MicroBatch]
"""Returns so many samples, after skipping so many. They are the same on every rank."""

Score = Callable[[Any, Any], Mapping[str, Any]]

SIZES = 2, 3


@dataclass(frozen=True)
class Trial:
    """Two small passes of different sizes, which leave no trace."""

    context: ForwardContext
    model: ParallelModel
    outputs: list[Any]
    batches: list[MicroBatch]
    needs_grad: bool
    """Whether the forward pass takes derivatives itself."""
    output_joiner: Joiner | None
    batch_joiner: Joiner | None

    @classmethod
    def run(
        cls, model: ParallelModel, context: ForwardContext, examples: Examples
    ) -> "Trial | None":
        """Returns None if the code does not work on so few samples."""
        first, second = SIZES
        batches = [examples(first, 0), examples(second, first)._replace(start=first)]
        for needs_grad in (False, True):
            try:
                passes = outputs_of(model, context, batches, needs_grad)
            except UsageError:
                raise
            except Exception:  # A true mistake shows again on a real batch.
                continue
            outputs, placed = [output for output, _ in passes], [batch for _, batch in passes]
            data = [context.loss_batch(batch).data for batch in placed]
            joiners = Joiner.learn(*outputs, SIZES), Joiner.learn(*data, SIZES)  # type: ignore[call-arg]
            return cls(context, model, outputs, placed, needs_grad, *joiners)
        return None

    @property
    def is_ragged(self) -> bool:
        return bool(self.output_joiner and self.output_joiner.is_ragged(self.outputs))

    def adds_up(self, source: str, score: Score) -> bool:
        """Whether the function's sums over two batches are its sums over both as one.

        They are not if it returns one number, compares samples, or changes the task's state.
        """
        try:
            with Snapshot(self.model.task) as before:
                apart = [self._totals(source, score, *pair) for pair in self._parts()]
                if before.has_changed():
                    return False
            if not all(isinstance(t, Total) for totals in apart for t in totals.values()):
                return False
            # On noise too: a count of right answers may agree by chance on one set of outputs.
            return self._is_sum(source, score) and self._with_noise()._is_sum(source, score)
        except UsageError:
            raise
        except Exception:  # It needs more samples, as AUC needs both classes.
            return False

    def unused_items(self, source: str, score: Score) -> frozenset[Any]:
        """Returns the items of the batch of which the function needs only the shapes."""
        output, batch = self._parts()[1]

        def works_without(key: Any) -> bool:
            try:
                emptied = batch._replace(data=without_values(batch.data, frozenset([key])))
                return _agree(expected, self._trying(source, score, output, emptied))
            except Exception:
                return False

        try:
            expected = self._trying(source, score, output, batch)
        except Exception:
            return frozenset()
        return frozenset(filter(works_without, keys_of(batch.data)))

    def _parts(self) -> list[tuple[Any, MicroBatch]]:
        return list(zip(self.outputs, map(self.context.loss_batch, self.batches), strict=True))

    def _with_noise(self) -> "Trial":
        generator = torch.Generator().manual_seed(0)

        def shuffled(tensor: Tensor) -> Tensor:
            """Keeps the values within their range, as probabilities must be."""
            order = torch.randperm(tensor.numel(), generator=generator).to(tensor.device)
            is_sampled = tensor.is_floating_point() and set(tensor.shape) & set(SIZES)
            return tensor.flatten()[order].view(tensor.shape) if is_sampled else tensor

        return replace(self, outputs=[map_tensors(output, shuffled) for output in self.outputs])

    def _is_sum(self, source: str, score: Score) -> bool:
        if not self.output_joiner or not self.batch_joiner:
            return True
        parts = self._parts()
        first, second = (self._trying(source, score, *part) for part in parts)
        data = self.batch_joiner.join([batch.data for _, batch in parts], are_batches=True)
        both = self.output_joiner.join(self.outputs), MicroBatch(data, sum(SIZES))
        sums = {name: first[name] + second[name] for name in first.keys() & second.keys()}
        together = self._trying(source, score, *both)
        return _agree(sums, {name: together[name] for name in sums})

    def _trying(
        self, source: str, score: Score, output: Any, batch: MicroBatch
    ) -> dict[str, Tensor]:
        """Returns each name's numbers as one vector, and leaves no trace."""
        with Snapshot(self.model.task):
            totals = self._totals(source, score, output, batch)
        return {name: _flat(total) for name, total in totals.items()}

    def _totals(
        self, source: str, score: Score, output: Any, batch: MicroBatch
    ) -> dict[str, Total | Tensor]:
        with torch.set_grad_enabled(self.needs_grad):
            values = self.context.score(score, output, batch)
        return {name: as_total(source, value, batch) for name, value in values.items()}


def outputs_of(
    model: ParallelModel,
    context: ForwardContext,
    batches: list[MicroBatch],
    with_grad: bool,
    in_turn: bool = False,
) -> list[tuple[Any, MicroBatch]]:
    """Returns each pass's output and its batch on the device, and leaves no trace.

    A pipeline takes batches of any size only `in_turn`.
    """
    found: list[tuple[Any, MicroBatch]] = []
    # Copies, since a model may change its input in place.
    copies = [b._replace(data=map_tensors(b.data, lambda t: t.detach().clone())) for b in batches]
    context = replace(context, training=False, on_output=lambda *both: found.append(both))
    with Snapshot(model.module), torch.set_grad_enabled(with_grad):
        try:
            if in_turn and model.dims.pipeline:
                model.runner.run_in_turn(copies[0], context)  # type: ignore[union-attr]
            else:
                model.evaluate(copies, context, on_whole=with_grad)
        except SecondDerivativeError:
            found.clear()
            model.evaluate(copies, context, on_whole=True)
        finally:
            model.release()
    return found


def keying_draws(
    model: ParallelModel, context: ForwardContext, scores: Iterable[Score], is_split: bool = True
) -> AbstractContextManager[None]:
    """Returns the context in which `context` runs its passes, and calls these on their outputs."""

    def try_on(batch: MicroBatch, with_grad: bool) -> None:
        dummies = context.for_dummies()
        for output, placed in outputs_of(model, dummies, [batch], with_grad, in_turn=True):
            for score in scores:
                with Snapshot(model.task), torch.set_grad_enabled(with_grad), suppress(Exception):
                    dummies.score(score, output, dummies.loss_batch(placed))

    name = context.objective.key, context.position[0]
    computation = Computation(name, try_on, is_split, has_backward=context.training)
    return context.randomness.computing(context.position, computation)


def _flat(total: Total | Tensor) -> Tensor:
    parts = total if isinstance(total, Total) else [total]
    return torch.cat([torch.as_tensor(part).detach().cpu().flatten() for part in parts])


def _agree(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    def is_close(a: Tensor, b: Tensor) -> bool:
        tolerance = 1e-9 if a.dtype is torch.float64 else 1e-4
        return torch.allclose(a.double(), b.double(), tolerance, tolerance**2, equal_nan=True)

    return all(is_close(values, second[name]) for name, values in first.items())
