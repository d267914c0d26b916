"""Which configuration is best, over its seeds."""

import math
import statistics
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Standing(Generic[Key]):
    configuration: Key
    values: list[float]
    lacking: int
    """Seeds that diverged, failed or have not got there."""

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)

    @property
    def sd(self) -> float | None:
        return statistics.stdev(self.values) if len(self.values) > 1 else None


def rank(scores: Iterable[tuple[Key, float | None]], higher_is_better: bool) -> list[Standing[Key]]:
    """Best first. One that lacks seeds comes behind, or its lucky seed could win."""
    by_configuration: dict[Key, list[float | None]] = {}
    for configuration, score in scores:
        by_configuration.setdefault(configuration, []).append(score)
    standings = []
    for configuration, seeds in by_configuration.items():
        if values := [score for score in seeds if score is not None and math.isfinite(score)]:
            standings.append(Standing(configuration, values, len(seeds) - len(values)))
    sign = -1 if higher_is_better else 1
    return sorted(standings, key=lambda standing: (standing.lacking, sign * standing.mean))
