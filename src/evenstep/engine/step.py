"""Turns a step's gradients into its update and its result: norms, clipping and skipping."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
from torch import Tensor

from evenstep.config.precision import ScaledPrecision
from evenstep.config.settings import Settings
from evenstep.engine.parameters import TrainedTensors
from evenstep.engine.passes import AUX_LOSS, MetricAccumulator, merged
from evenstep.engine.precision import HOPELESS_SKIPS, LossScale
from evenstep.parallel.collectives import local_gradient
from evenstep.parallel.dims import ParallelDims, ParamShard
from evenstep.protocols import Updater

CLIP_EPSILON = 1e-6
"""As in `torch.nn.utils.clip_grad_norm_`."""


def values_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Their gradients; of a sparse one, the stored values. Changing these changes the gradients."""
    values = []
    for parameter in parameters:
        gradient = local_gradient(parameter)
        if gradient is not None and gradient.is_sparse:
            parameter.grad = gradient.coalesce()
            gradient = parameter.grad._values()
        if gradient is not None and gradient.numel():
            values.append(gradient)
    return values


def total_norm(parameters: Iterable[Tensor], order: float) -> Tensor | float:
    """Of their gradients."""
    if not (gradients := values_of(parameters)):
        return 0.0
    is_half = gradients[0].dtype in (torch.float16, torch.bfloat16)
    norms = torch._foreach_norm(gradients, order, dtype=torch.float32 if is_half else None)
    # Offloaded parameters leave some gradients on the host and some on the device.
    if len({norm.is_cpu for norm in norms}) > 1:
        norms = tuple(norm.cpu() for norm in norms)
    total: Tensor = torch.linalg.vector_norm(torch.stack(norms), order)
    return total


def norm_of(norms: Sequence[float], order: float) -> float:
    if len(norms) == 1:
        return norms[0]
    return float(torch.linalg.vector_norm(torch.tensor(norms, dtype=torch.float64), order))


def clip_factor(norm: float, limit: float | None) -> float:
    return 1.0 if limit is None else min(1.0, limit / (norm + CLIP_EPSILON))


def multiply(parameters: Iterable[Tensor], factor: float) -> None:
    if factor != 1 and (gradients := values_of(parameters)):
        torch._foreach_mul_(gradients, factor)


# A step that the host does not wait for. The device works out the clipping, and skips if need be.
#
# Its numbers travel back behind it, and are read once the next step has been queued.


def can_run_ahead(device: torch.device) -> bool:
    return device.type == "cuda"


def divisor_and_skip(
    loss: Tensor, weight: Tensor, norm: Tensor, unit: float, limit: float | None
) -> tuple[Tensor, Tensor]:
    """As a fused optimizer takes them. `unit` over `weight` turns the gradients into means."""
    to_mean = unit / weight
    norm = norm * to_mean
    clipping = 1.0 if limit is None else (limit / (norm + CLIP_EPSILON)).clamp(max=1)
    is_usable = loss.isfinite() & norm.isfinite()  # Without weight, the norm is not.
    return (to_mean * clipping).reciprocal().float(), (~is_usable).float()


def fetch_later(numbers: Tensor) -> Callable[[], list[float]]:
    if not numbers.is_cuda:
        return numbers.tolist
    copy, arrived = numbers.to("cpu", non_blocking=True), torch.cuda.Event()
    arrived.record()

    def fetch() -> list[float]:
        arrived.synchronize()
        return copy.tolist()

    return fetch


# From the sums of a step's passes to its update and its result.


@dataclass
class StepResult:
    loss: float
    grad_norm: float
    overflowed: bool = False
    divergence: str | None = None
    """Why training cannot go on."""
    extras: dict[str, float] = field(default_factory=dict)


PendingResult = Callable[[], StepResult]
"""To be called once on every rank, in the order of the steps."""


class Stepper:
    def __init__(
        self,
        holdings: Mapping[str, ParamShard],
        trained: TrainedTensors,
        updater: Updater,
        settings: Settings,
        grid: ParallelDims,
    ) -> None:
        self._trained, self._updater, self._world = trained, updater, grid.world
        self._counted = [held.parameter for held in holdings.values() if held.is_first]
        self._limit, self._order = settings.train.clip_norm, float(settings.train.clip_norm_type)
        precision = settings.precision
        self.loss_scale = LossScale(precision) if isinstance(precision, ScaledPrecision) else None
        must_wait = not updater.is_fused or self.loss_scale or grid.layout.offloads_parameters
        (must_wait,) = grid.world.anyone(bool(must_wait))
        self.runs_ahead = can_run_ahead(grid.world.device) and not must_wait

    def step(self, tally: MetricAccumulator, unit: float, lr: float) -> PendingResult:
        """`unit` over the step's weight turns the gradients into those of the mean loss."""
        loss = tally.totals.pop("loss", None)
        own = [*(loss or (0.0, 0.0)), len(tally.totals), *[0.0] * self._world.size]
        own[3 + self._world.rank] = total_norm(self._counted, self._order)
        if self.runs_ahead:
            fetch = self._update_unseen(own, unit, lr)
            return lambda: self._result(tally, unit, *fetch())

        loss_sum, weight, has_extras, *norms = self._world.add_up([float(x) for x in own])
        norm = norm_of(norms, self._order)
        result = self._result(tally, unit, loss_sum, weight, has_extras, norm)
        if weight and not result.overflowed and not result.divergence:
            self._update(lr, unit / weight * clip_factor(result.grad_norm, self._limit))
        self._trained.drop_gradients()
        return lambda: result

    def _update(self, lr: float, factor: float) -> None:
        self._trained.take_gradients()
        if self._updater.is_fused and factor not in (0, 1):
            self._updater.step(lr, torch.full((), 1 / factor, dtype=torch.float32))
        else:
            multiply(self._trained.tensors.values(), factor)
            self._updater.step(lr)
        self._trained.copy_to_model()

    def _update_unseen(
        self, own: list[torch.Tensor | float], unit: float, lr: float
    ) -> Callable[[], list[float]]:
        totals = torch.zeros(len(own), dtype=torch.float64, device=self._world.device)
        for place, value in enumerate(own):
            if isinstance(value, torch.Tensor) or value:  # Or else a kernel for each rank.
                totals[place].add_(value)
        if self._world.size > 1:
            dist.all_reduce(totals)
        totals[3] = torch.linalg.vector_norm(totals[3:], self._order)
        loss, weight, _, norm = totals[:4]
        self._trained.take_gradients()
        self._updater.step(lr, *divisor_and_skip(loss, weight, norm, unit, self._limit))
        self._trained.copy_to_model()
        self._trained.drop_gradients()
        return fetch_later(totals[:4])

    def _result(self, tally: MetricAccumulator, unit: float, *totals: float) -> StepResult:
        """The same on every rank."""
        loss_sum, weight, has_extras, norm = totals
        sums = merged(self._world.gather(tally.numbers())) if has_extras else {}
        if AUX_LOSS in sums:
            sums[AUX_LOSS][-1] = weight
        extras = {name: total / over if over else 0.0 for name, (total, over) in sums.items()}
        loss, norm = (loss_sum / weight, norm * (unit / weight)) if weight else (0.0, 0.0)
        return self._judged(StepResult(loss, norm, extras=extras))

    def _judged(self, result: StepResult) -> StepResult:
        loss, norm, scale = result.loss, result.grad_norm, self.loss_scale
        is_finite = math.isfinite(loss) and math.isfinite(norm)
        if is_finite and not scale:
            return result
        culprit = f"the gradient norm is {norm}" if math.isfinite(loss) else f"the loss is {loss}"
        if not scale:
            return replace(result, divergence=culprit)
        used = scale.value
        scale.record(overflowed=not is_finite, loss_is_finite=math.isfinite(loss))
        divergence = f"{culprit}, after {HOPELESS_SKIPS} skips in a row" if scale.gave_up else None
        extras = result.extras | {"loss_scale": used, "skipped": scale.state.skipped}
        return StepResult(loss, norm, not is_finite, divergence, extras)
