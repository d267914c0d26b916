"""Finds what in a model makes its steps depend on the layout."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from evenstep.config.degrees import DEGREES, Limits
from evenstep.config.settings import Settings
from evenstep.config.size import in_bytes
from evenstep.engine.memory.capacity import capacity_of
from evenstep.engine.parallel import initial
from evenstep.engine.parallel.batch_norm import batch_norms
from evenstep.engine.precision import Numerics, call
from evenstep.errors import UsageError
from evenstep.protocols import MicroBatch
from evenstep.training.experiment import Experiment
from evenstep.training.forecast import Forecast
from evenstep.training.preparing import Preparer


@dataclass(frozen=True)
class Findings:
    steps: int | None
    micro_batch: int
    """The largest that fits twice, since the ranks of a comparison share this machine."""
    limits: Limits
    planned: tuple[str, ...]
    """The keys of `parallel` that the model has a sharding plan for."""
    causes: dict[str, list[str]]
    """Each reason to expect differences, with the modules behind it."""
    is_calm_in_eval_mode: bool
    mixes_samples: bool
    notes: tuple[str, ...]


def probe(settings: Settings) -> Findings:
    experiment, capacity = Preparer().prepare(settings), capacity_of(settings.hardware)
    if not capacity.is_gpu:
        capacity = capacity._replace(size=capacity.size // 2)
    forecast, sizes = Forecast(experiment, capacity), experiment.plan.layout.smaller()
    if not (fitting := next(filter(forecast.fits, sizes), None)):
        raise UsageError(
            f"The check compares with one device, which would need about "
            f"{in_bytes(forecast.peak(sizes[-1]).total)} and has {in_bytes(capacity.size)}. "
            "Check a smaller model of the same kind, such as one with two layers."
        )
    model, numerics = experiment.build_model(), Numerics(settings.precision, torch.device("cpu"))
    initial.allocate(model)
    numerics.cast_model(model)

    def loss(count: int, skip: int = 0) -> float:
        return _loss_sum(experiment, model, numerics, experiment.data.first_batch(count, skip))

    draws, causes = _Draws(model), dict[str, list[str]]()
    loss(2)
    for name, module in draws.found.items():
        is_dropout = "drop" in type(module).__name__.lower() or hasattr(module, "dropout")
        causes.setdefault("dropout" if is_dropout else "random numbers", []).append(name)
    if norms := [name for name, norm in batch_norms(model).items() if norm.training]:
        causes["batch norm"] = norms
    draws.found.clear()
    model.eval()
    together, apart = loss(4), loss(2) + loss(2, skip=2)
    limit = 1e-4 if settings.precision.name in ("fp64", "fp32", "tf32") else 5e-2
    parts = forecast.footprint.parts
    return Findings(
        experiment.plan.steps,
        fitting.micro_batch,
        forecast.footprint.limits,
        planned=tuple(key for key in (*DEGREES, "sequence") if parts.allows(key)),
        causes=causes,
        is_calm_in_eval_mode=not draws.found,
        mixes_samples=not draws.found and abs(together - apart) > limit * abs(together),
        notes=tuple(experiment.cautions()),
    )


@torch.no_grad()
def _loss_sum(
    experiment: Experiment, model: nn.Module, numerics: Numerics, batch: MicroBatch
) -> float:
    inputs, targets, _ = batch
    with numerics.autocast():
        output = call(model, numerics.place_input(inputs))
    return float(experiment.task.loss(output, numerics.place_target(targets)).sum)


class _Draws:
    """Notes each module that draws random numbers itself, and not only through another."""

    def __init__(self, model: nn.Module) -> None:
        self.found: dict[str, nn.Module] = {}
        self._names = {
            module: name or type(module).__name__ for name, module in model.named_modules()
        }
        self._running: list[nn.Module] = []
        self._state: object = None
        for module in self._names:
            module.register_forward_pre_hook(self._enter)
            module.register_forward_hook(self._leave)

    def _enter(self, module: nn.Module, *_: Any) -> None:
        self._look()
        self._running.append(module)

    def _leave(self, *_: Any) -> None:
        self._look()
        self._running.pop()

    def _look(self) -> None:
        host: Tensor = torch.get_rng_state()
        numpy: Any = np.random.get_state()
        state = host.numpy().tobytes(), random.getstate(), numpy[1].tobytes(), numpy[2]
        if self._running and state != self._state:
            self.found[self._names[self._running[-1]]] = self._running[-1]
        self._state = state
