"""The gradient of a loss over the global batch, however the layout splits that.

| The loss | How it is taken |
|---|---|
| Adds up over the samples | On each micro-batch |
| Is a function of all outputs | Once, on the gathered outputs, by gradient caching |
| Has no outputs to gather | In one pass over the whole batch, on every rank |
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evenstep.engine.joining import Joiner, moved, without_values
from evenstep.engine.losses import MetricAccumulator, Objective, as_total, targets_per_sample
from evenstep.engine.passes import ForwardContext, require_gradient
from evenstep.engine.precision import map_tensors, tensors_in
from evenstep.engine.probe import Examples, Trial, keying_draws, outputs_of
from evenstep.engine.snapshot import Snapshot
from evenstep.parallel.model import ParallelModel, SecondDerivativeError
from evenstep.protocols import MicroBatch, Total

log = logging.getLogger(__name__)


class RankBatch(NamedTuple):
    """This rank's share of a global batch."""

    micro_batches: Sequence[MicroBatch]
    whole: Callable[[], MicroBatch]
    """Loads the samples of all ranks, as one micro-batch."""


class Summed(NamedTuple):
    """What a backward pass leaves besides the gradients."""

    accumulator: MetricAccumulator
    to_sum: float
    """Multiplying by this gives the gradients of the summed loss."""


@dataclass(frozen=True)
class _Caching:
    """How to take a loss on the outputs of all micro-batches."""

    outputs: Joiner
    batches: Joiner | None
    unused_items: frozenset[Any]
    needs_grad: bool


_IN_PARTS, _IN_ONE_PASS = "in parts", "in one pass"
_Route = _Caching | str


class _RaggedError(Exception):
    """The micro-batches' outputs are padded to different lengths."""


class Backward:
    """Runs the passes of one `step.backward`. It tries each loss once, to choose how."""

    def __init__(self, model: ParallelModel, examples: Examples, usual_weight: float) -> None:
        self._model, self._examples, self.usual_weight = model, examples, usual_weight
        layout = model.dims.layout
        self._ranks = layout.data_parallel
        self._is_split = self._ranks > 1 or layout.accumulation > 1
        self._routes: dict[object, _Route] = {}

    def run(self, batch: RankBatch, context: ForwardContext) -> Summed:
        """Leaves on each parameter the gradient of the summed loss, times a scale."""
        with keying_draws(self._model, context, [_loss_of(context.objective)], self._is_split):
            return self._run_by_route(batch, context)

    def _run_by_route(self, batch: RankBatch, context: ForwardContext) -> Summed:
        model = self._model
        route = self._route(batch, context)
        if context.on_loss and route != _IN_PARTS:  # Cached gradients have no second derivative.
            route = _IN_ONE_PASS
        may_need_whole = model.gathered and not context.objective.on_pairs
        if not may_need_whole and not isinstance(route, _Caching):
            return self._run(route, batch, context, on_whole=bool(context.on_loss))
        # These show only in the pass. Nothing is remembered, so that a resumed run does the same.
        before, on_whole = Snapshot(model.module), bool(context.on_loss)
        while True:
            try:
                fresh = replace(context, accumulator=MetricAccumulator())
                return self._run(route, batch, fresh, on_whole)
            except _RaggedError:
                route = _IN_ONE_PASS
            except (SecondDerivativeError, RuntimeError) as error:
                reads_shards = isinstance(error, SecondDerivativeError) or "DTensor" in str(error)
                if on_whole or not may_need_whole or not reads_shards:
                    raise
                on_whole = True
            model.release()
            model.drop_gradients()
            before.restore()

    def _run(
        self, route: _Route, batch: RankBatch, context: ForwardContext, on_whole: bool
    ) -> Summed:
        batches = batch.micro_batches
        if not self._is_split:
            context.whole_weight = None if context.dims.pipeline else self.usual_weight
        elif isinstance(route, _Caching):
            context = _CachingContext.of(context, route, self._model, batch)
            batches = [batches[-1], *batches[:-1]]
        elif route == _IN_ONE_PASS:
            # Every rank counts it, in the sum and in the weight.
            batches, context.whole_weight = [batch.whole()], self.usual_weight
            context.scale /= self._ranks
        self._model.train(batches, context, on_whole)
        return Summed(context.accumulator, self._model.gradient_divisor / context.scale)

    def _route(self, batch: RankBatch, context: ForwardContext) -> _Route:
        objective = context.objective
        if objective.adds_up or context.dims.pipeline or not (self._is_split or context.on_loss):
            return _IN_PARTS
        if objective.key not in self._routes:
            route = self._routes[objective.key] = self._find_route(batch, context)
            if route == _IN_ONE_PASS and self._is_split and context.dims.world.is_main:
                log.info(
                    "Note: %s is a function of the whole batch, and has no outputs that can be "
                    "gathered by sample, so each device takes the whole batch in one pass. To "
                    "split the batch, return a value for each sample.",
                    objective.name.replace("The ", "the ", 1),
                )
        return self._routes[objective.key]

    def _find_route(self, batch: RankBatch, context: ForwardContext) -> _Route:
        objective, context = context.objective, context.for_dummies()
        score = _loss_of(objective)
        if not (trial := Trial.run(self._model, context, self._examples)):
            return _IN_ONE_PASS
        if trial.adds_up(objective.name, score):
            return _IN_PARTS
        if not objective.loss or not trial.output_joiner or trial.is_ragged:
            return _IN_ONE_PASS
        unused = trial.unused_items(objective.name, score)
        return _Caching(trial.output_joiner, trial.batch_joiner, unused, trial.needs_grad)


def _loss_of(objective: Objective) -> Callable[[Any, Any], dict[str, Any]]:
    loss = objective.loss
    return lambda output, batch: {"loss": loss(output, batch) if loss else output}


@dataclass
class _CachingContext(ForwardContext):
    """Gradient caching (Gao et al. 2021), which needs the activations of one micro-batch at a time.

    All micro-batches but the last first run without a graph. The last one's pass takes the loss on
    all outputs, with its gradient for each. The others then run again, to pass theirs on.
    """

    route: _Caching = field(init=False)
    load_whole: Callable[[], MicroBatch] = field(init=False)
    passes: list[tuple[Any, MicroBatch]] = field(init=False)
    gradients: dict[int, list[Tensor | None]] | None = None
    """Those of each micro-batch's output tensors, by the place of its first sample."""

    @classmethod
    def of(
        cls, context: ForwardContext, route: _Caching, model: ParallelModel, batch: RankBatch
    ) -> "_CachingContext":
        made = cls(**{entry.name: getattr(context, entry.name) for entry in fields(context)})
        made.route, made.load_whole, made.passes = route, batch.whole, []
        if earlier := list(batch.micro_batches[:-1]):
            passes = outputs_of(model, context, earlier, route.needs_grad)
            made.passes = [(output, context.loss_batch(part)) for output, part in passes]
        return made

    def _loss(self, output: Any, batch: MicroBatch, has_side_losses: bool) -> Tensor:
        """Returns a stand-in that has the loss's gradient for this output."""
        output = self.numerics.widen(output)
        if self.gradients is None:
            self.gradients = self._take_loss([*self.passes, *[(output, batch)] * bool(batch.size)])
        tensors = tensors_in(output)
        gradients = self.gradients[batch.start] if batch.size else [None] * len(tensors)
        return sum(  # type: ignore[return-value]
            (tensor * (0 if gradient is None else gradient)).sum()
            for tensor, gradient in zip(tensors, gradients, strict=True)
            if tensor.requires_grad
        )

    def _take_loss(self, own: list[tuple[Any, MicroBatch]]) -> dict[int, list[Tensor | None]]:
        route, ranks = self.route, self.dims.layout.data_parallel
        parts = gathered_passes(self, own, route.unused_items)
        outputs = [map_tensors(self.numerics.widen(output), _leaf) for output, _ in parts]
        if route.outputs.is_ragged(outputs):
            raise _RaggedError
        batch = self._whole_batch([part for _, part in parts])
        assert self.objective.loss
        value = self.score(self.objective.loss, route.outputs.join(outputs), batch)
        if not isinstance(total := as_total(self.objective.name, value, batch), Total):
            weight = int(targets_per_sample(batch).sum())
            total = Total(total * weight, weight)
        require_gradient(self.objective.name, total.sum)

        # Every rank takes this loss, so a task's own parameters get a share of their gradient.
        if self.counts_loss:
            share = Total(
                total.sum.double() / ranks, torch.as_tensor(total.weight).double() / ranks
            )
            self.accumulator.add("loss", share)
        share_of_scale = self.scale / self.dims.layout.copies
        (total.sum * share_of_scale).backward()
        return {
            part.start: [
                None if leaf.grad is None else leaf.grad / share_of_scale
                for leaf in tensors_in(output)
            ]
            for output, (_, part) in zip(outputs, parts, strict=True)
        }

    def _whole_batch(self, parts: list[MicroBatch]) -> MicroBatch:
        joiner, data = self.route.batches, [part.data for part in parts]
        if not joiner or joiner.is_ragged(data):
            return self.loss_batch(self.place(self.load_whole()))
        return MicroBatch(joiner.join(data, are_batches=True), sum(part.size for part in parts))


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point() or tensor.is_complex())


def gathered_passes(
    context: ForwardContext, own: list[tuple[Any, MicroBatch]], unused_items: frozenset[Any]
) -> list[tuple[Any, MicroBatch]]:
    """Returns the outputs and batches of all ranks' passes, in the order of their samples."""
    world = context.dims.world
    own = [(out, b._replace(data=without_values(b.data, unused_items))) for out, b in own]
    if world.size > 1:
        shares: list[Any] = world.gather(moved(own, "cpu") if context.counts_loss else [])
        own = [part for share in shares for part in share]
    return sorted(moved(own, world.device), key=lambda part: part[1].start)
