"""`Engine`: backward, update, evaluation and the state to save, on any layout and precision."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from evenstep.config.precision import ScaledPrecision
from evenstep.config.settings import Settings
from evenstep.engine.compiling import Compiler
from evenstep.engine.parameters import (
    TrainedTensors,
    as_shards,
    gradient_norm,
    read_own_shards,
    scale_gradients,
)
from evenstep.engine.passes import AUX_LOSS, ForwardContext, MetricAccumulator, merged
from evenstep.engine.precision import HOPELESS_SKIPS, LossScale, Numerics
from evenstep.engine.statistics import Statistics
from evenstep.parallel.batch_norm import batch_norms
from evenstep.parallel.dims import ParallelDims, shard_of
from evenstep.parallel.parallelize import parallelize
from evenstep.parallel.plan import Parts
from evenstep.parallel.surgery import bare_name
from evenstep.protocols import MicroBatch, Region, Shard, Stored, UpdaterFactory
from evenstep.seeding import derive_seed, preserving_randomness, seed_all
from evenstep.torch_private import BatchNormBase

if TYPE_CHECKING:
    from evenstep.tasks.base import Task

CLIP_EPSILON = 1e-6
"""As in `torch.nn.utils.clip_grad_norm_`."""


@dataclass
class StepResult:
    """The numbers of one step, which are the same on every rank."""

    loss: float
    grad_norm: float
    overflowed: bool = False
    divergence: str | None = None
    """Why training cannot go on."""
    extras: dict[str, float] = field(default_factory=dict)


PendingResult = Callable[[], StepResult]
"""Waits for a step's result. To be called once on every rank, in the order of the steps."""


_NORMS = 3
"""One all-reduce carries the summed loss, its weight and the number of other metrics. From this
place on, it has each rank's gradient norm."""


class _Backward(NamedTuple):
    """What `backward` leaves for `update`, besides the gradients."""

    micro_batches: Sequence[MicroBatch]
    accumulator: MetricAccumulator
    to_sum: float
    """Multiplying by this gives the gradients of the summed loss."""


class Engine:
    """Holds this rank's part of the model and the optimizer. All ranks call every method."""

    def __init__(
        self,
        model: nn.Module,
        parts: Parts,
        task: "Task",
        updaters: UpdaterFactory,
        settings: Settings,
        dims: ParallelDims,
        compiler: Compiler,
        usual_weight: float,
    ) -> None:
        """`usual_weight` is a guess at a step's weight, and must be the same on any layout."""
        self._task, self._settings, self._usual_weight = task, settings, usual_weight
        self._dims, self.world, precision = dims, dims.world, settings.precision
        self.module = model
        self.shapes = {bare_name(name): t.shape for name, t in model.state_dict().items()}
        """The whole shape of each tensor in the module's state."""
        self.parameter_count = sum(p.numel() for p in model.parameters())
        self.trained_count = sum(p.numel() for p in model.parameters() if p.requires_grad)
        parameters = model.named_parameters(remove_duplicate=False)
        self.trained_names = {bare_name(name) for name, p in parameters if p.requires_grad}

        self._numerics = Numerics(precision, self.world.device)
        self._compiler, self._compiled = compiler, compiler.apply(model, parts, dims)
        self._model = parallelize(model, parts, dims, self._numerics, settings.seed)
        has_masters = precision.has_masters
        self._trained = TrainedTensors(
            self._model.param_shards, dims, updaters.needs_whole, has_masters
        )
        with preserving_randomness(self.world.device):  # So that a restart draws the same.
            self._updater = updaters.build(self._trained.tensors)
        (self._has_evaluation_weights,) = self.world.anyone(self._updater.has_evaluation_weights)
        self._has_own_weights = has_masters or self._has_evaluation_weights
        (has_norms,) = self.world.anyone(bool(self._training_norms()))
        self.has_stale_batch_norm = has_norms and self._has_evaluation_weights
        """Whether its running statistics are those of other weights than the evaluated ones."""
        self._normed_parameters = [
            param.parameter for param in self._model.param_shards.values() if param.is_first
        ]
        self._clip_norm, self._norm_type = (
            settings.train.clip_norm,
            float(settings.train.clip_norm_type),
        )
        self._loss_scale = LossScale(precision) if isinstance(precision, ScaledPrecision) else None
        must_wait = (
            not self._updater.is_fused or self._loss_scale or dims.layout.offloads_parameters
        )
        (must_wait,) = self.world.anyone(bool(must_wait))
        self.runs_ahead = can_run_ahead(self.world.device) and not must_wait
        """Whether asking for a step's result before queueing the next would idle the device."""
        self._backward: _Backward | None = None

    # Training.

    def begin_step(self, number: int) -> None:
        """Seeds the random generators from the step's number, so that a resume draws the same."""
        self._seed("step", number)
        self._compiler.begin_step()

    def backward(self, micro_batches: Sequence[MicroBatch]) -> None:
        """Leaves on each parameter its gradient over the micro-batches of all ranks.

        It is that of the summed loss times a scale. `update` turns it into that of the mean.
        """
        # The step's true weight is known only after the last forward pass on every rank. Until
        # then a guess keeps the gradients at their final size, which matters in 16 bits.
        scale = (self._loss_scale.value if self._loss_scale else 1.0) / self._usual_weight
        context = ForwardContext(self._task, self._numerics, self._dims, training=True, scale=scale)
        self._model.train(micro_batches, context)
        self._backward = _Backward(
            micro_batches, context.accumulator, self._model.gradient_divisor / scale
        )

    def update(self, lr: float) -> PendingResult:
        """Clips the gradients of the mean loss, steps the optimizer, and clears them.

        A step without targets, or with numbers that are not finite, changes no weight.
        """
        assert self._backward, "update() needs a backward() before it"
        (_, accumulator, to_sum), self._backward = self._backward, None
        loss = accumulator.totals.pop("loss", None)
        own = [*(loss or (0.0, 0.0)), len(accumulator.totals), *[0.0] * self.world.size]
        own[_NORMS + self.world.rank] = gradient_norm(self._normed_parameters, self._norm_type)
        if self.runs_ahead:
            fetch = self._update_without_waiting(own, to_sum, lr)
            return lambda: self._result(accumulator, to_sum, *fetch())

        loss_sum, weight, has_extras, *norms = self.world.add_up([float(x) for x in own])
        norm = _joint_norm(norms, self._norm_type)
        result = self._result(accumulator, to_sum, loss_sum, weight, has_extras, norm)
        if weight and not result.overflowed and not result.divergence:
            self._update_after_waiting(
                lr, to_sum / weight * _clip_factor(result.grad_norm, self._clip_norm)
            )
        self._trained.drop_gradients()
        return lambda: result

    def _update_after_waiting(self, lr: float, factor: float) -> None:
        """Steps the optimizer on the gradients times `factor`."""
        self._trained.take_gradients()
        if self._updater.is_fused and factor not in (0, 1):
            self._updater.step(lr, torch.full((), 1 / factor, dtype=torch.float32))
        else:
            scale_gradients(self._trained.tensors.values(), factor)
            self._updater.step(lr)
        self._trained.copy_to_model()

    def _update_without_waiting(
        self, own: list[torch.Tensor | float], to_sum: float, lr: float
    ) -> Callable[[], list[float]]:
        """Queues the update without waiting: the device clips, and skips if need be."""
        totals = torch.zeros(len(own), dtype=torch.float64, device=self.world.device)
        for place, value in enumerate(own):
            if isinstance(value, torch.Tensor) or value:  # Or else a kernel for each rank.
                totals[place].add_(value)
        if self.world.size > 1:
            dist.all_reduce(totals)
        totals[_NORMS] = torch.linalg.vector_norm(totals[_NORMS:], self._norm_type)
        loss, weight, _, norm = totals[: _NORMS + 1]
        self._trained.take_gradients()
        self._updater.step(lr, *_divisor_and_skip(loss, weight, norm, to_sum, self._clip_norm))
        self._trained.copy_to_model()
        self._trained.drop_gradients()
        return fetch_later(totals[: _NORMS + 1])

    def _result(self, accumulator: MetricAccumulator, to_sum: float, *totals: float) -> StepResult:
        """Returns a step's result from its sums over all ranks."""
        loss_sum, weight, has_extras, norm = totals
        sums = merged(self.world.gather(accumulator.numbers())) if has_extras else {}
        if AUX_LOSS in sums:
            sums[AUX_LOSS][-1] = weight
        extras = {name: total / over if over else 0.0 for name, (total, over) in sums.items()}
        loss, norm = (loss_sum / weight, norm * (to_sum / weight)) if weight else (0.0, 0.0)
        return self._check_finite(StepResult(loss, norm, extras=extras))

    def _check_finite(self, result: StepResult) -> StepResult:
        """Marks a result that has overflowed or diverged, and moves the loss scale."""
        loss, norm, scale = result.loss, result.grad_norm, self._loss_scale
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

    def watching_activations(self, statistics: Statistics) -> AbstractContextManager[None]:
        """Returns a context within which the layers' outputs go into `statistics`."""
        return statistics.watching(self._model.module, self._compiled)

    def summarize_step(self, statistics: Statistics) -> None:
        """Adds the inputs, weights and gradients to `statistics`, between backward and update."""
        assert self._backward
        micro_batches, accumulator, to_sum = self._backward
        (weight,) = self.world.add_up([accumulator.numbers().get("loss", [0.0])[-1]])
        statistics.add_step(micro_batches, self._model.param_shards, to_sum / (weight or math.inf))

    # Evaluation.

    def evaluate(self, batches: Iterable[MicroBatch]) -> dict[str, float]:
        """Returns the task's metrics over all ranks' batches, and their `count` of samples."""
        self._seed("evaluation")
        with self._evaluation_weights(), _eval_mode(self._model.module), _eval_mode(self._task):
            accumulator = self._forward(batches)
        counts, shares = zip(
            *self.world.gather((accumulator.count, accumulator.numbers())), strict=True
        )
        means = {name: _mean(*total) for name, total in merged(shares).items()}
        metrics = self._task.summarize(means) if means else {}
        return metrics | {"count": sum(counts)}

    def calibrate(self, batches: Iterable[MicroBatch], statistics: Statistics) -> None:
        """Runs the batches in training mode, so that batch norm and observers take them in."""
        self._seed("calibration")
        with statistics.watching(self._model.module):
            self._forward(batches)
        self._model.align_buffers()

    def recompute_batch_norm(self, batches: Iterable[MicroBatch]) -> None:
        """Sets the running statistics to their mean over these batches, at the evaluated weights.

        Training does not read them, so they need not be put back.
        """
        self._seed("batch norm")
        momenta = {norm: norm.momentum for norm in self._training_norms()}
        with self._evaluation_weights(), _eval_mode(self._model.module):
            for norm in momenta:
                norm.reset_running_stats()
                norm.training, norm.momentum = True, None
            self._forward(batches)
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        self._model.align_buffers()

    def _training_norms(self) -> list[BatchNormBase]:
        norms = batch_norms(self._model.module).values()
        return [norm for norm in norms if norm.training and norm.track_running_stats]

    @torch.no_grad()
    def _forward(self, batches: Iterable[MicroBatch]) -> MetricAccumulator:
        model, remaining = self._model, iter(batches)
        context = ForwardContext(self._task, self._numerics, self._dims, training=False)
        model.align_buffers()
        while some := list(itertools.islice(remaining, model.runner.evaluated_together)):
            model.evaluate(some, context)
        model.release()
        return context.accumulator

    def _seed(self, *position: int | str) -> None:
        """Seeds this rank. Tensor-parallel ranks share a seed, as they repeat each other's work."""
        rank = self.world.rank // self._dims.parallel.tensor
        seed_all(derive_seed(self._settings.seed, *position, rank), self.world.device)

    @contextmanager
    def _evaluation_weights(self) -> Iterator[None]:
        """Gives the model the weights to evaluate and to hand out, until the context ends."""
        if not self._has_evaluation_weights:
            yield
            return
        with self._updater.evaluation_weights():
            self._trained.copy_to_model()
            yield
        self._trained.copy_to_model()

    # Saving and restoring.

    def weights_are_finite(self) -> bool:
        own = all(tensor.isfinite().all() for tensor in self._trained.tensors.values())
        return not self.world.anyone(not own)[0]

    def weights(self) -> dict[str, Shard]:
        """Returns this rank's shards of the bare module's state, copied to the CPU."""
        with self._evaluation_weights():
            return {
                name: replace(shard, values=shard.values.to("cpu", copy=True))
                for name, shard in self._model.state().items()
            }

    def regions(self) -> dict[str, Region]:
        """Returns the part of each parameter that this rank holds."""
        parameters = self._model.module.named_parameters()
        return {bare_name(name): shard_of(parameter).region for name, parameter in parameters}

    def optimizer_state(self) -> dict[str, Any]:
        """Returns this rank's part of all that training needs besides `weights`."""
        trained = self._trained
        own_weights = sorted(trained.saved_here) if self._has_own_weights else []
        return {
            "updater": as_shards(self._updater.state(), trained),
            "weights": {name: trained.shards[name] for name in own_weights},
            "loss_scale": asdict(self._loss_scale.state) if self._loss_scale else None,
        }

    def load_weights(self, weights: Mapping[str, Stored]) -> None:
        self._model.load_state(weights)
        self._trained.copy_from_model()

    def start_from(self, weights: Mapping[str, Stored]) -> None:
        """Takes other initial weights. An optimizer such as Lookahead has copied the first."""
        self.load_weights(weights)
        self._updater.restart()

    def end_with(self, weights: Mapping[str, Stored]) -> None:
        """Takes weights that are evaluated as they are. Training cannot go on afterwards."""
        self._model.load_state(weights)
        self._has_evaluation_weights = self.has_stale_batch_norm = False

    def load_optimizer_state(
        self, saved: dict[str, Any], with_weights: bool, resumes: bool = False
    ) -> None:
        shards = self._trained.shards
        self._updater.load_state(read_own_shards(saved["updater"], shards), resumes)
        if self._loss_scale and saved["loss_scale"]:
            self._loss_scale.load(saved["loss_scale"])
        if with_weights:
            for name in saved["weights"].keys() & shards.keys():
                shards[name].values.detach().copy_(saved["weights"][name][shards[name].region])
            self._trained.copy_to_model()


def _joint_norm(norms: Sequence[float], order: float) -> float:
    if len(norms) == 1:
        return norms[0]
    return float(torch.linalg.vector_norm(torch.tensor(norms, dtype=torch.float64), order))


def _clip_factor(norm: float, limit: float | None) -> float:
    return 1.0 if limit is None else min(1.0, limit / (norm + CLIP_EPSILON))


def can_run_ahead(device: torch.device) -> bool:
    """Whether the host can queue the next step while this device works on one."""
    return device.type == "cuda"


def _divisor_and_skip(
    loss: Tensor, weight: Tensor, norm: Tensor, to_sum: float, limit: float | None
) -> tuple[Tensor, Tensor]:
    """Returns a fused optimizer's divisor for the gradients, and its flag to skip the update."""
    to_mean = to_sum / weight
    norm = norm * to_mean
    clipping = 1.0 if limit is None else (limit / (norm + CLIP_EPSILON)).clamp(max=1)
    is_usable = loss.isfinite() & norm.isfinite()  # Without weight, the norm is not.
    return (to_mean * clipping).reciprocal().float(), (~is_usable).float()


def fetch_later(numbers: Tensor) -> Callable[[], list[float]]:
    """Starts a copy to the host, and returns a function that waits for it."""
    if not numbers.is_cuda:
        return numbers.tolist
    copy, arrived = numbers.to("cpu", non_blocking=True), torch.cuda.Event()
    arrived.record()

    def fetch() -> list[float]:
        arrived.synchronize()
        return copy.tolist()

    return fetch


def _mean(*numbers: float) -> float | list[float]:
    *sums, weight = numbers
    means = [total / weight if weight else math.nan for total in sums]
    return means[0] if len(means) == 1 else means


@contextmanager
def _eval_mode(model: nn.Module) -> Iterator[None]:
    """Puts each module back as it was, since a model may keep some in eval mode on purpose."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    yield
    model.train()
    for module, was_training in modes:
        module.training = was_training
