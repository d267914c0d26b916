"""Scores a split with a task's loss and metrics, the same on any micro-batch and rank count.

What adds up over the samples is summed as it comes. For any other function the outputs are kept,
and it is called once on all of them.
"""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from evenstep.engine.backward import gathered_passes
from evenstep.engine.joining import Joiner, moved, without_values
from evenstep.engine.losses import MetricAccumulator, as_part, as_total, merged
from evenstep.engine.passes import ForwardContext
from evenstep.engine.probe import Examples, Trial
from evenstep.parallel.model import ParallelModel
from evenstep.protocols import MicroBatch, Score, Total


@dataclass
class _Plan:
    """Which functions need the whole split, and how to keep the outputs for them."""

    whole: set[str]
    outputs: Joiner | None = None
    batches: Joiner | None = None
    unused_items: frozenset[Any] = frozenset()
    needs_grad: bool = False
    in_one_pass: bool = False


@dataclass
class _Scored:
    """What one rank has of a split so far."""

    accumulator: MetricAccumulator = field(default_factory=MetricAccumulator)
    kept: list[tuple[Any, MicroBatch]] = field(default_factory=list)


class Scorer:
    """Runs a split's forward passes, and turns their outputs into metrics."""

    def __init__(
        self,
        model: ParallelModel,
        context: ForwardContext,
        scores: Mapping[str, Score],
        examples: Examples,
    ) -> None:
        """Takes the functions to score with, by what messages call them."""
        self._model, self._context, self._examples = model, context, examples
        self._scores, self._plan = scores, None if scores else _Plan(set())

    def takes_one_pass(self) -> bool:
        """Whether a function needs the whole split, and the outputs cannot be joined by sample."""
        return self._planned().in_one_pass

    def score(self, batches: Iterable[MicroBatch]) -> tuple[dict[str, Any], int]:
        """Returns the mean of each value over all ranks' batches, and the number of samples."""
        plan, scored, world = self._planned(), _Scored(), self._context.dims.world
        if self._scores:
            context = replace(self._context, on_output=lambda *both: self._add(scored, *both))
            self.forward(batches, context, plan.needs_grad)
        elif self._context.counts_loss:
            scored.accumulator.count = sum(batch.size for batch in batches)
        own = scored.accumulator
        counts, shares, wholes = zip(
            *world.gather((own.count, own.numbers(), plan.whole)), strict=True
        )
        means = {name: _mean(*total) for name, total in merged(shares).items()}
        plan.whole = set().union(*wholes)
        if plan.whole and sum(counts):
            means |= self._score_whole(plan, scored.kept)
        return dict(sorted(means.items(), key=lambda item: item[0] != "loss")), sum(counts)

    def forward(
        self, batches: Iterable[MicroBatch], context: ForwardContext, with_grad: bool = False
    ) -> None:
        """Runs the batches through the model, which hands their outputs to `context`."""
        model, remaining = self._model, iter(batches)
        model.align_buffers()
        with torch.set_grad_enabled(with_grad):
            while some := list(itertools.islice(remaining, model.runner.evaluated_together)):
                model.evaluate(some, context, on_whole=with_grad)
        model.release()

    def _planned(self) -> _Plan:
        self._plan = self._plan or self._make_plan()
        return self._plan

    def _make_plan(self) -> _Plan:
        whole = {source for source, score in self._scores.items() if score.adds_up is False}
        unknown = {source: s for source, s in self._scores.items() if s.adds_up is None}
        # A pipeline's rank cannot try the model alone. There, the first batch tells.
        if not unknown or self._context.dims.pipeline:
            return _Plan(whole)
        if not (trial := Trial.run(self._model, self._context, self._examples)):
            return _Plan(set(self._scores), needs_grad=False, in_one_pass=True)
        whole |= {source for source, s in unknown.items() if not trial.adds_up(source, s.function)}
        unused = [
            trial.unused_items(source, self._scores[source].function) for source in sorted(whole)
        ]
        plan = _Plan(whole, trial.output_joiner, trial.batch_joiner, needs_grad=trial.needs_grad)
        plan.unused_items = frozenset.intersection(*unused) if unused else frozenset()
        plan.in_one_pass = bool(whole) and not (plan.outputs and plan.batches)
        return plan

    def _add(self, scored: _Scored, output: Any, batch: MicroBatch) -> None:
        plan, context = self._planned(), self._context
        # In one pass, every rank has the whole split.
        if not context.counts_loss or (plan.in_one_pass and context.dims.place.data):
            return
        batch, accumulator = context.loss_batch(batch), scored.accumulator
        for source, score in self._scores.items():
            if source in plan.whole:
                continue
            values = context.score(score.function, output, batch)
            if (
                context.dims.pipeline
                and not accumulator.count
                and _has_scalar(source, values, batch)
            ):
                plan.whole.add(source)
                continue
            for name, value in values.items():
                accumulator.add(name, as_part(source, value, batch))
        accumulator.count += batch.size if context.dims.place.context == 0 else 0
        if plan.whole:
            data = without_values(batch.data, plan.unused_items)
            scored.kept.append(moved((output, batch._replace(data=data)), "cpu"))

    @torch.no_grad()
    def _score_whole(self, plan: _Plan, kept: list[tuple[Any, MicroBatch]]) -> dict[str, Any]:
        parts = gathered_passes(self._context, kept, frozenset())
        outputs, data = [output for output, _ in parts], [part.data for _, part in parts]
        output, batch = parts[0]
        if len(parts) > 1:
            output = (plan.outputs or Joiner.by_rows(output)).join(outputs)
            whole = (plan.batches or Joiner.by_rows(batch.data)).join(data, are_batches=True)
            batch = MicroBatch(whole, sum(part.size for _, part in parts))
        means = {}
        for source in (source for source in self._scores if source in plan.whole):
            values = self._context.score(self._scores[source].function, output, batch)
            for name, value in values.items():
                total = as_total(source, value, batch)
                total = total if isinstance(total, Total) else Total(total, 1)
                means[name] = _mean(*total.sum.double().reshape(-1).tolist(), float(total.weight))
        return means


def _has_scalar(source: str, values: Mapping[str, Any], batch: MicroBatch) -> bool:
    return any(not isinstance(as_total(source, value, batch), Total) for value in values.values())


def _mean(*numbers: float) -> float | list[float]:
    *sums, weight = numbers
    means = [total / weight if weight else math.nan for total in sums]
    return means[0] if len(means) == 1 else means
