"""Successive halving: train all a little, and only the best on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from evenstep.runs.ranking import rank
from evenstep.sweep.files import Halving
from evenstep.sweep.grid import Choice

WHOLE = Fraction(1)


@dataclass(frozen=True)
class Scores:
    """A configuration's value of `eval.metric` for each seed, or None where it has none."""

    values: Sequence[float | None]
    has_failed: bool = False
    """By an error, which says nothing about the configuration. Divergence does."""


Measure = Callable[[Sequence[Choice], Fraction], list[Scores]]
"""Trains configurations to a share of their run."""


def race(
    entrants: Sequence[Choice], measure: Measure, halving: Halving | None, higher_is_better: bool
) -> dict[Choice, tuple[Fraction, Scores]]:
    """How far each configuration got, and its scores there."""
    reached: dict[Choice, tuple[Fraction, Scores]] = {}
    entrants = list(dict.fromkeys(entrants))
    rungs = [rung.amount / 100 for rung in halving.rungs] if halving else []
    for share in (*rungs, WHOLE):
        scores = dict(zip(entrants, measure(entrants, share), strict=True))
        reached |= {choice: (share, found) for choice, found in scores.items()}
        if halving:
            seeds = [(choice, value) for choice, found in scores.items() for value in found.values]
            leaders = rank(seeds, higher_is_better)[: math.ceil(len(entrants) / halving.factor)]
            entrants = [standing.configuration for standing in leaders]
    return reached
