"""The mean, spread and range of inputs, activations, gradients and weights, over all ranks."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from evenstep import side_outputs
from evenstep.engine.parameters import gradients_of
from evenstep.parallel.dims import ParamShard, shard_of
from evenstep.parallel.world import World
from evenstep.protocols import MicroBatch
from evenstep.structures import map_tensors


class _Moments(NamedTuple):
    """The count, sums and range of a tensor's finite values, and the count of the others."""

    finite: int = 0
    others: int = 0
    total: float = 0.0
    squares: float = 0.0
    least: float = math.inf
    most: float = -math.inf

    @classmethod
    def of(cls, tensor: Tensor, factor: float) -> Self:
        values = tensor[tensor.isfinite()].double() * factor
        if not len(values):
            return cls(others=tensor.numel())
        numbers = torch.stack([values.sum(), values.square().sum(), *values.aminmax()]).tolist()
        return cls(len(values), tensor.numel() - len(values), *numbers)

    def joined(self, other: Self) -> "_Moments":
        sums: Any = (a + b for a, b in zip(self[:4], other[:4], strict=True))
        least, most = min(self.least, other.least), max(self.most, other.most)
        return _Moments(*sums)._replace(least=least, most=most)

    def summary(self) -> dict[str, float]:
        mean, square = (x / self.finite if self.finite else math.nan for x in self[2:4])
        return {
            "mean": mean,
            "std": math.sqrt(max(square - mean**2, 0.0)),
            "min": self.least,
            "max": self.most,
            "not_finite": self.others / (self.finite + self.others),
        }


class Statistics:
    """Collects the moments of tensors, by their kind and name."""

    def __init__(self, kinds: Collection[str]) -> None:
        self._found: dict[str, dict[str, _Moments]] = {kind: {} for kind in kinds}

    @contextmanager
    def watching(
        self, model: nn.Module, compiled: Collection[nn.Module], is_probe: Callable[[], object]
    ) -> Iterator[None]:
        """Takes the outputs of the innermost modules. No hook runs inside a `compiled` one."""
        inner = {part for module in compiled for part in module.modules() if part is not module}
        with ExitStack() as hooks:
            for name, module in model.named_modules() if "activations" in self._found else ():
                if module in compiled or not (module in inner or list(module.children())):
                    hook = partial(self._add_output, name or "model", is_probe)
                    hooks.enter_context(module.register_forward_hook(hook))
            yield

    def add_step(
        self, batches: Sequence[MicroBatch], params: Mapping[str, ParamShard], to_mean: float
    ) -> None:
        """Adds a step's inputs, weights and gradients, ahead of clipping and of the update."""
        for batch in (batch for batch in batches if batch.size):
            for part, value in (("input", batch.input), ("target", batch.target)):
                named = value.items() if isinstance(value, Mapping) else [(part, value)]
                for name, item in named:
                    self._add("inputs", name, item)
        for name, param in params.items():
            if param.is_first:
                self._add("weights", name, param.shard.values)
                self._add("gradients", name, gradients_of([param.parameter]), to_mean)

    def over(self, world: World) -> dict[str, dict[str, dict[str, float]]]:
        totals: dict[str, dict[str, _Moments]] = {kind: {} for kind in self._found}
        for found in world.gather(self._found):
            for kind, moments in found.items():
                for name, own in moments.items():
                    totals[kind][name] = own.joined(totals[kind].get(name, _Moments()))
        return {
            kind: {name: total.summary() for name, total in moments.items()}
            for kind, moments in totals.items()
        }

    def _add_output(self, name: str, is_probe: Callable[[], object], *call: object) -> None:
        if side_outputs.counted_samples() and not is_probe():
            self._add("activations", name, call[-1])

    def _add(self, kind: str, name: str, value: object, factor: float = 1.0) -> None:
        def add(tensor: Tensor) -> Tensor:
            values = shard_of(tensor).values
            if values.numel() and not values.is_complex() and not values.is_sparse:
                found[name] = _Moments.of(values, factor).joined(found.get(name, _Moments()))
            return tensor

        if kind in self._found:
            found = self._found[kind]
            map_tensors(value, add)
