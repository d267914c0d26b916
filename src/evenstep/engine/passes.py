"""Runs one micro-batch's forward pass and loss, and accumulates the metrics."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from evenstep.engine.precision import Numerics, map_tensors, to_device
from evenstep.errors import UsageError
from evenstep.parallel.activations import offloading
from evenstep.parallel.collectives import own_part, sources_of
from evenstep.parallel.dims import ParallelDims, is_dtensor
from evenstep.protocols import IGNORED_TARGET, MicroBatch, Total
from evenstep.side_outputs import SideOutputs

if TYPE_CHECKING:
    from evenstep.tasks.base import Task

AUX_LOSS = "aux_loss"
_TAKEN_NAMES = ("loss", AUX_LOSS, "grad_norm", "lr", "loss_scale", "skipped")


@dataclass
class MetricAccumulator:
    """This rank's sums over micro-batches, in fp64. They stay on the device until `numbers`."""

    totals: dict[str, Total] = field(default_factory=dict)
    count: int = 0

    def add(self, name: str, total: Total) -> None:
        own, weight = _detached(total.sum), _detached(total.weight)
        if before := self.totals.get(name):
            own, weight = _exact(before.sum) + _exact(own), _exact(before.weight) + _exact(weight)
        self.totals[name] = Total(own, weight)

    def numbers(self) -> dict[str, list[float]]:
        """Returns each name's sums, followed by its weight."""
        return {
            name: [*total.sum.double().reshape(-1).tolist(), float(total.weight)]
            for name, total in self.totals.items()
        }


def merged(shares: Iterable[dict[str, list[float]]]) -> dict[str, list[float]]:
    """Returns the sum of the ranks' `numbers`."""
    totals: dict[str, list[float]] = {}
    for name, numbers in (item for share in shares for item in share.items()):
        before = totals.get(name, [0.0] * len(numbers))
        totals[name] = [a + b for a, b in zip(before, numbers, strict=True)]
    return totals


def _detached(value: Any) -> Any:
    return value.detach() if getattr(value, "requires_grad", False) else value


def _exact(value: Tensor | float) -> Any:
    return value.double() if isinstance(value, Tensor) else value


@dataclass
class ForwardContext:
    """Runs micro-batches through the model and the task, for one step or one evaluation."""

    task: "Task"
    numerics: Numerics
    dims: ParallelDims
    training: bool
    scale: float = 1.0
    """What the loss sum is multiplied by, ahead of the backward pass."""
    accumulator: MetricAccumulator = field(default_factory=MetricAccumulator)

    def input_of(self, batch: MicroBatch) -> Any:
        return self.numerics.place_input(batch.input)

    def sharded_loss(self) -> AbstractContextManager[Any]:
        """Returns a context in which cross-entropy works on logits that are split by class."""
        if not (self.dims.tensor and self.task.takes_parts):
            return nullcontext()
        from torch.distributed.tensor.parallel import loss_parallel

        return loss_parallel()

    def run(self, batch: MicroBatch, forward: Callable[[], Any], is_last: bool = True) -> Any:
        """Returns what to go backward from: the loss, or a stage's output unless it `is_last`."""
        offloads = self.training and self.dims.parallel.offload_activations
        with (
            self.numerics.autocast(cache=not self.dims.saves_memory),
            offloading() if offloads else nullcontext(),
            SideOutputs(batch.size) as side,
        ):
            output = forward()
        if not self.training:
            return self._measure(output, batch) if is_last else output
        result = self._loss(output, batch) if is_last else output
        if side.losses or side.metrics:
            return self._with_side_outputs(result, side, batch)
        return result

    def _loss(self, output: Any, batch: MicroBatch) -> Tensor:
        if self.dims.tensor and not self.task.takes_parts:
            output = map_tensors(output, _gathered)
        loss, weight = self.task.loss(output, (None, self._target_of(batch)))
        loss = _gathered(loss)
        if batch.size and self._counts_loss:
            self.accumulator.add("loss", Total(loss, weight))
        # Context-parallel ranks add their gradients, also where each has taken the whole loss.
        takers = 1 if self.dims.splits_targets else self.dims.parallel.context
        return loss * (self.scale / takers if batch.size else 0.0)

    def _measure(self, output: Any, batch: MicroBatch) -> Tensor:
        if self.dims.tensor:
            output = map_tensors(output, _gathered)
        if batch.size and self._counts_loss:
            self.accumulator.count += batch.size if self.dims.place.context == 0 else 0
            pair = None, self._target_of(batch)
            self.accumulator.add("loss", self.task.loss(output, pair))
            for name, total in self.task.metrics(output, pair).items():
                self.accumulator.add(name, total)
        return torch.zeros((), device=self.dims.world.device)

    @property
    def _counts_loss(self) -> bool:
        """Whether this is the one rank that counts a loss which several ranks take."""
        place = self.dims.place
        return place.tensor == 0 and (self.dims.splits_targets or place.context == 0)

    def _target_of(self, batch: MicroBatch) -> Any:
        target = self.numerics.place_target(batch.target)
        context = self.dims.context
        return own_part(target, context, 1) if context and self.dims.splits_targets else target

    def _with_side_outputs(self, result: Any, side: SideOutputs, batch: MicroBatch) -> Any:
        dims = self.dims
        weights = to_device(_targets_per_sample(batch), dims.world.device)

        def weighted(name: str, per_sample: Tensor) -> Tensor:
            if per_sample.ndim != 1 or len(per_sample) < batch.size:
                raise UsageError(
                    f"The model's {name} has shape {list(per_sample.shape)}. Give one value for "
                    "each sample, so that it can be weighed the same on any layout."
                )
            exact = torch.promote_types(per_sample.dtype, torch.float32)
            return (per_sample[: batch.size].to(exact) * weights).sum()

        for name, values in side.metrics:
            if name in _TAKEN_NAMES:
                raise UsageError(f"The metric name {name} is taken. Choose another.")
            self.accumulator.add(name, Total(weighted(name, values), weights.sum()))
        if not side.losses:
            return result
        losses = [weighted("auxiliary loss", values) for values in side.losses]
        takers = dims.parallel.context * dims.parallel.tensor
        self.accumulator.add(
            AUX_LOSS, Total(torch.stack(losses).detach().double().sum() / takers, 0.0)
        )
        share = self.scale * torch.stack([loss / self._adders(loss) for loss in losses]).sum()
        first, *others = result if isinstance(result, tuple) else (result,)
        first = _AttachLoss.apply(first, share)  # type: ignore[no-untyped-call]
        return (first, *others) if others else first

    def _adders(self, loss: Tensor) -> int:
        """Returns the number of ranks whose gradients of an auxiliary loss get added."""
        parallel = self.dims.parallel
        kinds = sources_of(loss).kinds if self.dims.tensor else set()
        if len(kinds) > 1:
            raise UsageError(
                "An auxiliary loss combines tensors that parallel.tensor splits with some that it "
                "does not. Call add_loss for each kind on its own."
            )
        return parallel.context * (parallel.tensor if "split" in kinds else 1)


def _gathered(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def _targets_per_sample(batch: MicroBatch) -> Tensor:
    target = batch.target
    if not isinstance(target, Tensor) or not target.ndim or not batch.size:
        return torch.ones(batch.size, dtype=torch.long)
    counts = torch.ones_like(target) if target.is_floating_point() else target != IGNORED_TARGET
    return counts.long().reshape(batch.size, -1).sum(1)


class _AttachLoss(torch.autograd.Function):
    """Passes `x` on. Going backward from it also goes backward from `loss`, on any stage."""

    @staticmethod
    def forward(context: Any, x: Tensor, loss: Tensor) -> Tensor:
        context.one = torch.ones_like(loss)
        return x.view_as(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, context.one
