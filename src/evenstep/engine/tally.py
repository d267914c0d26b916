"""Sums over micro-batches and ranks, in fp64."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from evenstep.protocols import Total


@dataclass
class Tally:
    """This rank's part. It stays on the device until `numbers` are asked for."""

    totals: dict[str, Total] = field(default_factory=dict)
    count: int = 0

    def add(self, name: str, total: Total) -> None:
        own, weight = _detached(total.sum), _detached(total.weight)
        if before := self.totals.get(name):
            own, weight = _exact(before.sum) + _exact(own), _exact(before.weight) + _exact(weight)
        self.totals[name] = Total(own, weight)

    def numbers(self) -> dict[str, list[float]]:
        """Each name's sums, and last its weight."""
        return {
            name: [*total.sum.double().reshape(-1).tolist(), float(total.weight)]
            for name, total in self.totals.items()
        }


def merged(shares: Iterable[dict[str, list[float]]]) -> dict[str, list[float]]:
    totals: dict[str, list[float]] = {}
    for name, numbers in (item for share in shares for item in share.items()):
        before = totals.get(name, [0.0] * len(numbers))
        totals[name] = [a + b for a, b in zip(before, numbers, strict=True)]
    return totals


def _detached(value: Any) -> Any:
    return value.detach() if getattr(value, "requires_grad", False) else value


def _exact(value: Tensor | float) -> Any:
    return value.double() if isinstance(value, Tensor) else value
