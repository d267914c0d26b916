"""`Norms`: the norms of each layer's weights, gradients and updates."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from evenstep.config import callbacks
from evenstep.config.plan import Interval
from evenstep.parallel.collectives import local_gradient
from evenstep.parallel.dims import shard_of
from evenstep.parallel.surgery import bare_name
from evenstep.train.callbacks.base import InternalCallback

if TYPE_CHECKING:
    from evenstep.train.trainer import Trainer

_FALLBACK = Interval(steps=50)
"""Stands in for a `log.every` that does not tell ahead of a step whether it is due."""


class Norms(InternalCallback):
    """Logs `norms/weight/LAYER`, `norms/grad/LAYER` and `norms/update/LAYER`, from shards."""

    def __init__(self, settings: callbacks.Norms) -> None:
        self._every = Interval(steps=settings.every) if settings.every else None
        self._before: dict[str, Tensor] | None = None
        """The weights ahead of a step that is measured."""

    def before_step(self, run: "Trainer") -> None:
        plan, step = run.plan, run.step + 1
        every = self._every or (plan.log_every if plan.log_every.steps else _FALLBACK)
        if every.ends_at(step, None) or step == plan.steps:
            self._before = {n: shard_of(p).values.clone() for n, p in _parameters(run).items()}

    def before_update(self, run: "Trainer") -> None:
        if self._before is not None:
            gradients = ((name, local_gradient(p)) for name, p in _parameters(run).items())
            present = [(name, g) for name, g in gradients if g is not None]
            _log(run, "grad", present, run.engine.gradient_scale())

    def after_step(self, run: "Trainer") -> None:
        before, self._before = self._before, None
        if before is not None:
            now = {name: shard_of(p).values for name, p in _parameters(run).items()}
            _log(run, "weight", now.items())
            _log(run, "update", ((name, _wide(now[name]) - _wide(before[name])) for name in now))


def _parameters(run: "Trainer") -> dict[str, Tensor]:
    """Returns the trained parameters of which this rank counts its shard."""
    return {name: p.parameter for name, p in run.engine.param_shards.items() if p.is_first}


def _log(run: "Trainer", kind: str, shards: Iterable[tuple[str, Tensor]], scale: float = 1) -> None:
    norms = {name: torch.linalg.vector_norm(_wide(values)) for name, values in shards}
    layers = defaultdict(list)
    for of_rank in run.world.gather({name: float(norm) for name, norm in norms.items()}):
        for name, norm in of_rank.items():
            layers[bare_name(name).rpartition(".")[0] or name].append(norm)
    for layer in sorted(layers):
        run.log(f"norms/{kind}/{layer}", scale * math.hypot(*layers[layer]))


def _wide(values: Tensor) -> Tensor:
    values = values.coalesce().values() if values.is_sparse else values
    return values.detach().to(torch.promote_types(values.dtype, torch.float32))
