"""All that the training loop knows of the model: step, evaluate, save and restore."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from evenstep.config.machine import HalfWeights, ScaledPrecision
from evenstep.config.settings import Settings
from evenstep.engine import gradients
from evenstep.engine.data_parallel import Replicas
from evenstep.engine.loss_scale import HOPELESS_SKIPS, LossScale
from evenstep.engine.precision import MasterWeights, Numerics
from evenstep.engine.world import World
from evenstep.protocols import MicroBatch, Task, Updater
from evenstep.seeding import derive_seed, seed_all


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float
    overflowed: bool = False
    divergence: str | None = None
    """Why training cannot go on."""
    extras: dict[str, float] = field(default_factory=dict)


class Engine:
    def __init__(
        self,
        model: nn.Module,
        task: Task,
        make_updater: Callable[[Mapping[str, Tensor]], Updater],
        settings: Settings,
        world: World,
        usual_weight: float,
    ) -> None:
        """`usual_weight` is a guess at a step's weight, and must be the same on any layout."""
        self._task, self._settings, self._world = task, settings, world
        self._usual_weight = usual_weight
        precision = settings.precision
        self._numerics = Numerics(precision, world.device)
        self.model = self._numerics.place_model(model)
        if not model.training:  # Otherwise, parts that it has put in eval mode stay so.
            model.train()
        self._replicas = Replicas(self.model, world)

        trainable = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        has_masters = isinstance(precision, HalfWeights) and precision.master_weights
        self._masters = MasterWeights(trainable) if has_masters else None
        self._trained: Mapping[str, Tensor] = self._masters.tensors if self._masters else trainable
        self._updater = make_updater(self._trained)
        self._loss_scale = LossScale(precision) if isinstance(precision, ScaledPrecision) else None

    def train_step(self, micro_batches: Sequence[MicroBatch], step: int, lr: float) -> StepResult:
        """One update from the mean loss over all targets of the global batch."""
        seed_all(
            derive_seed(self._settings.seed, "step", step, self._world.rank), self._world.device
        )
        # The step's true weight is known only after the last forward pass on every rank. Until
        # then a guess keeps the gradients at their final size, which matters in 16 bits.
        scale = (self._loss_scale.value if self._loss_scale else 1.0) / self._usual_weight
        loss_sum, weight = self._world.add_up(self._accumulate(micro_batches, scale)).tolist()
        if self._masters:
            self._masters.take_gradients()
        grads = gradients.values_of(self._trained.values())

        to_mean = self._replicas.gradient_divisor / (scale * weight) if weight else 0.0
        loss = loss_sum / weight if weight else 0.0
        train = self._settings.train
        norm = gradients.total_norm(grads, float(train.clip_norm_type)) * to_mean if weight else 0.0
        is_finite = math.isfinite(loss) and math.isfinite(norm)
        if is_finite and weight:
            gradients.multiply(grads, to_mean * gradients.clip_factor(norm, train.clip_norm))
            self._updater.step(lr)
            if self._masters:
                self._masters.copy_to_model()
        for tensor in self._trained.values():
            tensor.grad = None
        return self._judge(loss, norm, is_finite)

    def _accumulate(self, micro_batches: Sequence[MicroBatch], scale: float) -> Tensor:
        """Run forward and backward. Returns this rank's loss sum and weight."""
        totals = torch.zeros(2, dtype=torch.float64, device=self._world.device)
        for number, batch in enumerate(micro_batches, start=1):
            with self._replicas.accumulating(more_to_come=number < len(micro_batches)):
                loss, weight = self._task.loss(*self._forward(self._replicas, batch))
                (loss * (scale if batch.size else 0.0)).backward()
            if batch.size:
                totals[0] += loss.detach()
                totals[1] += weight
        return totals

    def _forward(self, module: Callable[..., Any], batch: MicroBatch) -> tuple[Any, Any]:
        inputs = self._numerics.place_input(batch.input)
        with self._numerics.autocast():
            output = module(**inputs) if isinstance(inputs, Mapping) else module(inputs)
        return output, self._numerics.place_target(batch.target)

    def _judge(self, loss: float, norm: float, is_finite: bool) -> StepResult:
        culprit = f"the gradient norm is {norm}" if math.isfinite(loss) else f"the loss is {loss}"
        if not (scale := self._loss_scale):
            return StepResult(loss, norm, divergence=None if is_finite else culprit)
        used = scale.value
        scale.record(overflowed=not is_finite, loss_is_finite=math.isfinite(loss))
        divergence = f"{culprit}, after {HOPELESS_SKIPS} skips in a row" if scale.gave_up else None
        extras = {"loss_scale": used, "skipped": scale.state.skipped}
        return StepResult(loss, norm, not is_finite, divergence, extras)

    def evaluate(self, batches: Iterable[MicroBatch]) -> dict[str, float]:
        """The task's metrics over the batches of all ranks, and their `count` of samples."""
        count, totals = 0, dict[str, Tensor]()
        self._replicas.align_buffers()
        seed_all(
            derive_seed(self._settings.seed, "evaluation", self._world.rank), self._world.device
        )
        with torch.no_grad(), self.evaluation_weights(), _eval_mode(self.model):
            for batch in batches:
                count += batch.size
                for name, total in self._task.measure(*self._forward(self.model, batch)).items():
                    pair = totals.setdefault(name, total.sum.new_zeros(2, dtype=torch.float64))
                    pair[0] += total.sum
                    pair[1] += total.weight
        shares = self._world.gather((count, {name: t.tolist() for name, t in totals.items()}))
        means = _means([sums for _, sums in shares])
        metrics = self._task.summarize(means) if means else {}
        return metrics | {"count": sum(count for count, _ in shares)}

    @contextmanager
    def evaluation_weights(self) -> Iterator[None]:
        """Within, `model` holds the weights to evaluate and to hand out."""
        masters = self._masters if self._updater.has_evaluation_weights else None
        with self._updater.evaluation_weights():
            if masters:
                masters.copy_to_model()
            yield
        if masters:
            masters.copy_to_model()

    def parameter_counts(self) -> tuple[int, int]:
        """All, and those that are trained."""
        total = sum(parameter.numel() for parameter in self.model.parameters())
        return total, sum(tensor.numel() for tensor in self._trained.values())

    def weights_are_finite(self) -> bool:
        return all(tensor.isfinite().all() for tensor in self._trained.values())

    def bare_state(self) -> dict[str, Tensor]:
        return {_bare(name): tensor for name, tensor in self.model.state_dict().items()}

    def weights(self) -> dict[str, Tensor]:
        """A copy on the CPU, as the bare module would load it."""
        with self.evaluation_weights():
            return {name: t.detach().to("cpu", copy=True) for name, t in self.bare_state().items()}

    def optimizer_state(self) -> dict[str, Any]:
        """All that training needs besides `weights`."""
        has_own_weights = self._masters or self._updater.has_evaluation_weights
        return {
            "updater": self._updater.state(),
            "weights": dict(self._trained) if has_own_weights else {},
            "loss_scale": asdict(self._loss_scale.state) if self._loss_scale else None,
        }

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        self.model.load_state_dict({name: weights[_bare(name)] for name in self.model.state_dict()})
        if self._masters:
            self._masters.copy_from_model()

    def load_optimizer_state(self, state: dict[str, Any], with_weights: bool) -> None:
        self._updater.load_state(state["updater"])
        if self._loss_scale and state["loss_scale"]:
            self._loss_scale.load(state["loss_scale"])
        if with_weights:
            for name in state["weights"].keys() & self._trained.keys():
                self._trained[name].detach().copy_(state["weights"][name])
        if self._masters:
            self._masters.copy_to_model()


def _bare(name: str) -> str:
    """Without the wrapper that `torch.compile` puts around a module."""
    return name.replace("_orig_mod.", "")


def _means(shares: list[dict[str, list[float]]]) -> dict[str, float]:
    means = {}
    for name in dict.fromkeys(name for share in shares for name in share):
        total, weight = map(sum, zip(*(s[name] for s in shares if name in s), strict=True))
        means[name] = total / weight if weight else math.nan
    return means


@contextmanager
def _eval_mode(model: nn.Module) -> Iterator[None]:
    """Puts each module back as it was, since a model may keep some in eval mode on purpose."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    yield
    model.train()
    for module, was_training in modes:
        module.training = was_training
