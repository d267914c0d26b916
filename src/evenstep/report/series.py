"""The numbers behind each chart, for the figures and for the page alike."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from evenstep.report.comparison import AXES, Comparison
from evenstep.report.grouping import RATE, Configuration, spell
from evenstep.report.records import Numbers
from evenstep.report.tables import is_number

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#888888")
"""Okabe and Ito's, which colour-blind readers can tell apart. Grey replaces their faint yellow."""

_MOST_CELLS_A_SIDE = 16


@dataclass(frozen=True)
class Curve:
    """The mean over seeds, and the band from their lowest to their highest."""

    x: dict[str, Numbers]
    mean: Numbers
    low: Numbers
    high: Numbers


def curve(configuration: Configuration, metric: str, points: int) -> Curve | None:
    """Of the finished seeds, if any. With more rows than `points`, neighbours are averaged."""
    begun = [run for run in configuration.runs.values() if len(run.series(metric)[0])]
    runs = [run for run in begun if run.status == "finished"] or begun
    if not runs:
        return None
    series = [run.series(metric) for run in runs]
    # Up to where the first seed ends, or the mean would jump there.
    first, last = max(s[0] for s, _ in series), min(s[-1] for s, _ in series)
    steps = np.unique(np.concatenate([s[(first <= s) & (s <= last)] for s, _ in series]))
    steps = steps if len(steps) else np.array([last])
    starts = np.unique(np.linspace(0, len(steps), points, endpoint=False).astype(int))

    def thinned(values: Numbers) -> Numbers:
        return np.add.reduceat(values, starts) / np.diff(starts, append=len(steps))

    seeds = np.array([thinned(np.interp(steps, *one)) for one in series])
    x = {axis: thinned(np.mean([run.at_steps(axis, steps) for run in runs], 0)) for axis in AXES}
    return Curve(x, seeds.mean(0), seeds.min(0), seeds.max(0))


def sensitivity(comparison: Comparison) -> dict[str, dict[float, Configuration]]:
    """For each method, its best configuration at each rate. Empty unless some have several."""
    found: dict[str, dict[float, Configuration]] = {}
    methods = {"all": comparison.configurations} if comparison.by == RATE else comparison.methods
    for method, tried in methods.items():
        best = {c.example.settings.optimizer.lr: c for c in reversed(tried)}
        found[method] = {rate: best[rate] for rate in sorted(best) if rate}
    scored = (
        [c for c in rates.values() if c.scores(comparison.metric)] for rates in found.values()
    )
    counts = zip(map(len, scored), map(len, found.values()), strict=True)
    return found if any(with_result and tried > 1 for with_result, tried in counts) else {}


@dataclass(frozen=True)
class HeatMap:
    keys: tuple[str, str]
    rows: list[str]
    columns: list[str]
    cells: dict[tuple[str, str], Configuration]
    """The best of those with these two values."""


def heat_map(comparison: Comparison) -> HeatMap | None:
    def values(key: str) -> list[str]:
        found: list[Any] = [c.example.values.get(key) for c in comparison.configurations]
        ordered = sorted(found, key=lambda v: (0, v, "") if is_number(v) else (1, 0, spell(v)))
        return list(dict.fromkeys(map(spell, ordered)))

    keys = list(comparison.question.heat_map)
    if not keys:
        shared = (
            key
            for key in comparison.keys
            if all(key in c.example.values for c in comparison.configurations)
        )
        keys = [key for key in shared if len(values(key)) <= _MOST_CELLS_A_SIDE]
        keys = sorted(sorted(keys, key=lambda key: -len(values(key)))[:2], key=RATE.__eq__)
    if len(keys) < 2:
        return None
    cells = {
        (spell(c.example.values.get(keys[0])), spell(c.example.values.get(keys[1]))): c
        for c in reversed(comparison.configurations)
    }
    is_a_list = len(cells) == max(len(values(key)) for key in keys)
    if is_a_list and not comparison.question.heat_map:
        return None
    return HeatMap((keys[0], keys[1]), values(keys[0]), values(keys[1]), cells)


def shades(comparison: Comparison, grid: HeatMap) -> dict[tuple[str, str], float]:
    """Up to 1 for the best. By rank, so that one bad cell cannot flatten the rest."""
    sign = 1 if comparison.higher_is_better else -1
    means = {
        at: sign * m for at, c in grid.cells.items() if (m := c.mean(comparison.metric)) is not None
    }
    order = sorted(set(means.values()))
    return {at: (order.index(mean) + 1) / len(order) for at, mean in means.items()}


def cell_text(comparison: Comparison, configuration: Configuration) -> str:
    """A star marks one that lacks seeds."""
    if (mean := configuration.mean(comparison.metric)) is None:
        return "div." if configuration.diverged else "n/a"
    return f"{mean:#.3g}".removesuffix(".") + "*" * bool(
        configuration.diverged or configuration.missing
    )
