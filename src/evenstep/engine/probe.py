"""Finds out by trying what a user's model, loss and metrics allow when the batch is split."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from traceback import walk_tb
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from evenstep.engine.losses import Objective, as_total
from evenstep.engine.passes import ForwardContext
from evenstep.engine.randomness import Computation
from evenstep.engine.snapshot import Snapshot
from evenstep.errors import UsageError
from evenstep.parallel.dims import is_dtensor, shard_of
from evenstep.parallel.model import TASK, ParallelModel
from evenstep.protocols import MicroBatch, Total
from evenstep.structures import Joiner, is_close, keys_of, map_tensors, tensors_in, without_values
from evenstep.torch_private import gradient_hooks

Score = Callable[[Any, Any], Mapping[str, Any]]

_FEW, _MORE = range(2), range(4)
_SIZES = len(_FEW), len(_MORE)


@dataclass(frozen=True)
class Subject:
    """What a probe is told about a run."""

    examples: Callable[[Sequence[int]], MicroBatch]
    """Returns some of four samples, the same on every rank. The longest is last."""
    together: int
    """The samples that the model sees together."""
    has_users_model: bool
    has_own_step: bool
    is_lenient: bool = False
    """Whether the run began before layouts were refused for what a probe finds."""


class Change(NamedTuple):
    """State that a forward pass changes, and that lasts."""

    name: str
    can_rewind: bool
    """Whether it is the model's, no parameter, and changes alike whatever the samples are."""
    follows_samples: bool
    parameter: str | None
    """A parameter that it writes into."""


@dataclass(frozen=True)
class Trial:
    """Two small passes, of two samples and of those with two more, which leave no trace."""

    context: ForwardContext
    model: ParallelModel
    outputs: list[Any]
    batches: list[MicroBatch]
    needs_grad: bool
    """Whether the forward pass takes derivatives itself."""
    output_joiner: Joiner | None = None
    batch_joiner: Joiner | None = None
    change: Change | None = None
    mixes: bool = False
    """Whether a sample's output depends on the others, on their number or on the padding."""
    sums_differ: bool = False
    """Whether the loss's sum does, where the outputs cannot be compared."""

    @classmethod
    def run(cls, model: ParallelModel, context: ForwardContext, subject: Subject) -> "Trial | None":
        """Returns None if the code does not work on so few samples."""
        for needs_grad in (False, True):
            with _unless_the_pass_fails(), leaving_no_trace(model, context.objective):
                _move_weights(model)
                return cls(context, model, [], [], needs_grad)._tried(subject)
        return None

    @property
    def is_ragged(self) -> bool:
        return bool(self.output_joiner and self.output_joiner.is_ragged(self.outputs))

    def _tried(self, subject: Subject) -> "Trial":
        model, context = self.model, self.context
        roots = model.model, nn.ModuleDict({TASK: model.task})
        start = Snapshot(*roots, with_parameters=model.is_users, without=model.norms.modules)
        start.including(context.objective.forward)
        norms = Snapshot(*model.norms.modules)

        def passed(
            places: Sequence[int], before: Snapshot | None = None
        ) -> tuple[Any, MicroBatch, Snapshot]:
            """Returns the output and the batch of a pass, and the state after it."""
            batches = [subject.examples(places)]
            model.norms.extents.clear()
            if before:
                before.restore()
            try:
                last = outputs_of(model, context, batches, self.needs_grad)[-1]
                return *last, start.now()
            finally:
                start.restore()
                norms.restore()

        (few, few_batch, after_few), extents = passed(_FEW), set(model.norms.extents)
        more, more_batch, after_more = passed(_MORE)
        counts_padding = model.norms.extents != extents
        data = [context.loss_batch(batch).data for batch in (few_batch, more_batch)]
        joiner = Joiner.learn(few, more, _SIZES)
        trial = replace(
            self,
            outputs=[few, more],
            batches=[few_batch, more_batch],
            output_joiner=joiner,
            batch_joiner=Joiner.learn(data[0], data[1], _SIZES),
        )
        tolerance = context.numerics.tolerance

        def differ(first: Any, second: Any) -> bool:
            pairs = zip(tensors_in(first), tensors_in(second), strict=True)
            return any(not is_close(*pair, tolerance) for pair in pairs)

        if changed := start.differences(after_more):
            by_samples = after_few.differences(after_more)
            alike = [name for name in changed if name not in by_samples]
            try:  # What each pass overwrites unread, such as a stashed activation, does not last.
                again, _, after_both = passed(_MORE, after_few)
                moving = after_both.differences(after_more)
                lasting = [name for name in alike if name in moving] or alike * differ(again, more)
                if by_samples:  # These two passes differ only in the samples that went before.
                    other, _, after_other = passed(_MORE, after_more)
                    kept = [n for n in after_both.differences(after_other) if n in by_samples]
                    lasting += kept or by_samples * differ(again, other)
            except Exception:  # It has kept something of the smaller batch's size.
                lasting = by_samples = by_samples or changed
            lasting += model.module.state_dict().keys() & by_samples
            if subject.has_own_step and context.position[0] == "step":
                lasting += by_samples  # The step, or its next loss, may read it.
            trial = replace(trial, change=_change(model, lasting, by_samples))
        if context.randomness.shuffles or counts_padding:
            return replace(trial, mixes=True)
        if joiner and not trial.is_ragged:
            if joiner.begins_with(more, few, tolerance):
                return trial
            if not context.randomness.unkeyed:
                return replace(trial, mixes=True)
            # Draws that go by the batch's shape are the same if only a sample is replaced.
            other, other_batch, _ = passed([0, 2])
            shapes = ([t.shape for t in tensors_in(b.data)] for b in (few_batch, other_batch))
            if next(shapes) != next(shapes):
                return trial
            one, another = (joiner.cut(output, 0, 1) for output in (few, other))
            return replace(trial, mixes=not joiner.begins_with(one, another, tolerance))
        if context.randomness.unkeyed:
            return trial
        return replace(trial, sums_differ=trial._sums_differ(*passed(_MORE[len(_FEW) :])[:2]))

    def _sums_differ(self, rest: Any, rest_batch: MicroBatch) -> bool:
        context, source = self.context, self.context.objective.name
        parts = [*self._parts(), (rest, context.loss_batch(rest_batch))]
        with suppress(Exception):
            few, more, others = (
                self._trying(source, loss_of(context.objective), *p) for p in parts
            )
            sums = few["loss"] + others["loss"]
            tolerance = context.numerics.tolerance
            return len(sums) > 1 and not torch.allclose(sums, more["loss"], tolerance, tolerance**2)
        return False

    def adds_up(self, source: str, score: Score) -> bool:
        """Whether the function's sums over two batches are its sums over both as one.

        They are not if it returns one number, compares samples, or changes the task's state.
        """
        try:
            with Snapshot(self.model.task) as before:
                apart = [self._totals(source, score, *pair) for pair in self._parts()]
                if before.differences(before.now()):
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
            is_sampled = tensor.is_floating_point() and set(tensor.shape) & set(_SIZES)
            return tensor.flatten()[order].view(tensor.shape) if is_sampled else tensor

        return replace(self, outputs=[map_tensors(output, shuffled) for output in self.outputs])

    def _is_sum(self, source: str, score: Score) -> bool:
        if not self.output_joiner or not self.batch_joiner:
            return True
        parts = self._parts()
        parts[1] = parts[1][0], parts[1][1]._replace(start=len(_FEW))
        first, second = (self._trying(source, score, *part) for part in parts)
        data = self.batch_joiner.join([batch.data for _, batch in parts], are_batches=True)
        both = self.output_joiner.join(self.outputs), MicroBatch(data, sum(_SIZES))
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


def _change(model: ParallelModel, lasting: list[str], by_samples: list[str]) -> Change | None:
    if not lasting:
        return None
    own = [name for name in lasting if name in by_samples]
    parameters = dict(model.module.named_parameters())
    parameter = next((name for name in lasting if name in parameters), None)
    is_fixed = own or parameter or any(name.startswith((f"{TASK}.", "closure")) for name in lasting)
    return Change((own or lasting)[0], not is_fixed, bool(own), parameter)


def nonlinear_gradient(module: nn.Module) -> str | None:
    """Names what makes a parameter's gradient other than the sum of its samples' gradients."""
    for name, part in module.named_modules():
        if getattr(part, "scale_grad_by_freq", False):
            return f"{name} scales its gradient by the tokens' frequency in the batch"
    generator = torch.Generator().manual_seed(0)
    for name, parameter in module.named_parameters():
        for hook in gradient_hooks(parameter):
            a, b = (100 * torch.randn((2, *parameter.shape), generator=generator)).to(parameter)
            changed = [hook(gradient.clone()) for gradient in (a, b, a + b)]
            if changed[0] is not None and not is_close(changed[0] + changed[1], changed[2], 0.05):
                return f"A hook on {name} changes its gradient as a whole, as clipping does"
    return None


def _move_weights(model: ParallelModel) -> None:
    """Changes the weights, as training will.

    Zeros would hide what lies behind them, and an average that starts as a copy would not move.
    """
    generator = torch.Generator().manual_seed(0)
    for parameter in model.module.parameters() if model.is_users else ():
        values = shard_of(parameter).values
        if values.is_floating_point() and not values.any():
            values.copy_(0.1 * torch.randn(values.shape, generator=generator))
        elif parameter.requires_grad:
            values.mul_(0.9)


@contextmanager
def _unless_the_pass_fails() -> Iterator[None]:
    """Swallows what a user's code raises in a trial. A true mistake shows on a real batch too."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        modules = (frame.f_globals.get("__name__") for frame, _ in walk_tb(error.__traceback__))
        if ForwardContext.__module__ not in modules:
            raise


@contextmanager
def leaving_no_trace(model: ParallelModel, objective: Objective) -> Iterator[None]:
    """Encloses a probe, in which batch norm takes each sample alone and needs no other rank."""
    before, model.is_probed = model.is_probed, True
    try:
        with model.whole_if_small(), model.norms.seeing("sample"):
            snapshot = Snapshot(model.module, model.task, with_parameters=model.is_users)
            with snapshot.with_hooks().including(objective.forward):
                yield
    finally:
        model.is_probed = before


def loss_of(objective: Objective) -> Score:
    loss = objective.loss
    return lambda output, batch: {"loss": loss(output, batch) if loss else output}


def outputs_of(
    model: ParallelModel,
    context: ForwardContext,
    batches: Sequence[MicroBatch],
    with_grad: bool,
    in_turn: bool = False,
) -> list[tuple[Any, MicroBatch]]:
    """Returns each forward pass's output, and its batch on the device.

    A pipeline takes batches of any size only `in_turn`.
    """
    found: list[tuple[Any, MicroBatch]] = []

    def keep(output: Any, batch: MicroBatch) -> None:
        if any(map(is_dtensor, tensors_in(output))):
            raise RuntimeError("The output holds weights that FSDP has left as a DTensor.")
        found.append((map_tensors(output, _detached_copy), batch))

    # Copies, since a model may change its input in place, or return a view of its state.
    copies = [b._replace(data=map_tensors(b.data, _detached_copy)) for b in batches]
    context = replace(context, training=False, on_output=keep)
    with torch.set_grad_enabled(with_grad):
        try:
            if in_turn and model.dims.pipeline:
                model.runner.run_in_turn(copies[0], context)  # type: ignore[union-attr]
            else:
                for copy in copies:
                    model.evaluate([copy], context, on_whole=with_grad)
        finally:
            model.release()
    return found


def _detached_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def keying_draws(
    model: ParallelModel, context: ForwardContext, scores: Iterable[Score], is_split: bool = True
) -> AbstractContextManager[None]:
    """Returns the context in which `context` runs its passes, and calls these on their outputs."""

    def try_on(batch: MicroBatch, with_grad: bool) -> None:
        dummies = context.for_dummies()
        with leaving_no_trace(model, context.objective):
            passes = outputs_of(model, dummies, [batch], with_grad, in_turn=True)
        for output, placed in passes:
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
