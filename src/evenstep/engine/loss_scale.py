"""fp16's loss scale. It decides from global numbers alone, so all ranks decide alike."""

from dataclasses import dataclass
from typing import Any

from evenstep.config.machine import ScaledPrecision

HOPELESS_SKIPS = 10
"""A run has diverged after this many skips in a row that a lower scale cannot cure."""


@dataclass
class ScaleState:
    scale: float
    clean_steps: int = 0
    skipped: int = 0
    hopeless: int = 0


class LossScale:
    def __init__(self, settings: ScaledPrecision) -> None:
        self._fixed = None if settings.loss_scale == "dynamic" else settings.loss_scale
        self._growth_interval = settings.growth_interval
        self.state = ScaleState(settings.initial_scale)

    @property
    def value(self) -> float:
        return self._fixed or self.state.scale

    @property
    def gave_up(self) -> bool:
        return self.state.hopeless >= HOPELESS_SKIPS

    def record(self, overflowed: bool, loss_is_finite: bool) -> None:
        state = self.state
        if overflowed:
            can_fall = not self._fixed and state.scale > 1
            if can_fall:
                state.scale /= 2
            state.clean_steps, state.skipped = 0, state.skipped + 1
            state.hopeless = 0 if can_fall and loss_is_finite else state.hopeless + 1
            return
        state.clean_steps, state.hopeless = state.clean_steps + 1, 0
        if not self._fixed and state.clean_steps >= self._growth_interval:
            state.scale, state.clean_steps = min(state.scale * 2, 2.0**64), 0

    def load(self, saved: dict[str, Any]) -> None:
        self.state = ScaleState(**saved)
