"""Shares out time so that all sides meet the same drift, and sums up their ratios."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Player(Protocol):
    @property
    def step(self) -> int: ...

    def take_turn(self, seconds: float, goal: int) -> float:
        """Runs for that long or until it reaches the goal, and returns the time that it took."""
        ...


def play_rounds(players: Sequence[Player], goals: Sequence[int], turn: float) -> list[list[float]]:
    """Each player's time in each round. A round takes all of them to the next goal.

    Turns are in proportion to the times so far, so a slow player is not left to finish alone.
    """
    times: list[list[float]] = [[] for _ in players]
    for number, goal in enumerate(goals):
        usual = [statistics.median(own) if own else 1.0 for own in times]
        lengths = [turn * max(1.0, own / max(min(usual), 1e-3)) for own in usual]
        spent = [0.0] * len(players)
        while behind := [i for i in order(len(players), number) if players[i].step < goal]:
            for index in behind:
                spent[index] += players[index].take_turn(lengths[index], goal)
        for own, seconds in zip(times, spent, strict=True):
            own.append(seconds)
    return times


def order(count: int, round_number: int) -> list[int]:
    """Every other round is backwards, which cancels a steady drift."""
    return sorted(range(count), reverse=round_number % 2 == 1)


class Ratio(NamedTuple):
    median: float
    low: float
    high: float
    """With `low`, the quartiles. Of fewer than five pairs, the range."""
    pairs: int

    def __str__(self) -> str:
        spread = f"({self.low:.3f}–{self.high:.3f}, n={self.pairs})" if self.pairs > 1 else "(n=1)"
        return f"{self.median:.3f} × {spread}"


def paired_ratio(values: Sequence[float], baseline: Sequence[float]) -> Ratio:
    """Over the rounds that both took part in."""
    ratios = [value / base for value, base in zip(values, baseline, strict=False)]
    low, high = min(ratios), max(ratios)
    if len(ratios) >= 5:
        low, _, high = statistics.quantiles(ratios, method="inclusive")
    return Ratio(statistics.median(ratios), low, high, len(ratios))
