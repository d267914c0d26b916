"""fp16's loss scale. It decides from global numbers alone, so all ranks decide alike."""

from dataclasses import dataclass
from typing import Any

from evenstep.config.precision import ScaledPrecision

HOPELESS_SKIPS = 10
"""A run has diverged after this many skips in a row that a lower scale cannot cure."""
_MOVES_PER_RUNG = 3


@dataclass
class ScaleState:
    scale: float
    clean_steps: int = 0
    skipped: int = 0
    hopeless: int = 0
    interval: int | None = None
    """Once an adaptive interval has moved."""
    rises: int = 0
    falls: int = 0
    """Since the last rise."""


class LossScale:
    def __init__(self, settings: ScaledPrecision) -> None:
        self._fixed = None if settings.loss_scale == "dynamic" else settings.loss_scale
        self._factor, self._first_interval = settings.growth_factor, settings.growth_interval
        self._ladder = _ladder(*settings.adaptive_interval) if settings.adaptive_interval else []
        if self._ladder and self._first_interval not in self._ladder:
            self._first_interval = self._ladder[0]
        self.state = ScaleState(settings.initial_scale)

    @property
    def value(self) -> float:
        return self._fixed or self.state.scale

    @property
    def interval(self) -> int:
        return self.state.interval or self._first_interval

    @property
    def gave_up(self) -> bool:
        return self.state.hopeless >= HOPELESS_SKIPS

    def record(self, overflowed: bool, loss_is_finite: bool) -> None:
        state = self.state
        if overflowed:
            can_fall = not self._fixed and state.scale > 1
            if can_fall:
                state.scale = max(state.scale / self._factor, 1.0)
            self._note_fall()
            state.clean_steps, state.skipped = 0, state.skipped + 1
            state.hopeless = 0 if can_fall and loss_is_finite else state.hopeless + 1
            return
        state.clean_steps, state.hopeless = state.clean_steps + 1, 0
        if not self._fixed and state.clean_steps >= self.interval:
            state.scale, state.clean_steps = min(state.scale * self._factor, 2.0**64), 0
            self._note_rise()

    def load(self, saved: dict[str, Any]) -> None:
        self.state = ScaleState(**saved)

    def _note_rise(self) -> None:
        state = self.state
        state.rises, state.falls = (state.rises + 1) % _MOVES_PER_RUNG, 0
        if self._ladder and not state.rises:
            state.interval = next((r for r in self._ladder if r > self.interval), self._ladder[-1])

    def _note_fall(self) -> None:
        state = self.state
        state.falls = (state.falls + 1) % _MOVES_PER_RUNG
        if self._ladder and not state.falls and self.interval > self._ladder[0]:
            state.interval, state.rises = 1, 0  # So that the scale wins back quickly what it lost.


def _ladder(least: int, most: int) -> list[int]:
    """The intervals that an adaptive one climbs, as mindformers has them."""
    rungs = [most]
    while (rung := rungs[-1]) > least:
        if rung > 100:
            rungs.append(max(least, 100, rung // 200 * 100))
        else:
            rungs.append(max(least, 50 if rung == 100 else rung - max(1, least // 2)))
    return rungs[::-1]
