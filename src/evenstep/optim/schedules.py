"""The learning rate as a pure function of the number of updates done."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass

from evenstep.config import schedulers
from evenstep.config.plan import Plan

_REMAINING: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "sqrt": lambda done: 1 - math.sqrt(done),
}
"""How much of a descent's height is left when a share of its length is done."""


@dataclass(frozen=True)
class Schedule:
    settings: schedulers.Scheduler
    peak: float
    plan: Plan

    def rate(self, step: int, plateau_drops: int = 0) -> float:
        settings, peak, warmup = self.settings, self.peak, self.plan.warmup_steps
        if step < warmup:
            start = settings.start_lr.given(peak)
            return start + (peak - start) * step / warmup
        if isinstance(settings, schedulers.Phases):
            return self._in_phases(settings, step - warmup)
        if not isinstance(settings, schedulers.Decaying):
            return peak
        end = settings.end_lr.given(peak)
        match settings:
            case schedulers.Step():
                return max(end, peak * settings.gamma ** self._drops(settings, step))
            case schedulers.Plateau():
                return max(end, peak * settings.factor**plateau_drops)
            case schedulers.InverseSqrt():
                timescale, hold = self.plan.schedule_steps
                falling = max(0, step - warmup - hold)
                return max(end, peak * math.sqrt(timescale / (falling + timescale)))
        return end + (peak - end) * self._remaining(settings, step)

    def _remaining(self, settings: schedulers.Decaying, step: int) -> float:
        steps, warmup = self.plan.horizon, self.plan.warmup_steps
        assert steps  # The plan refuses these schedules otherwise.
        elapsed, length = step - warmup, steps - warmup
        if isinstance(settings, schedulers.Cosine):
            done = elapsed / length if step < steps else 1
            return _REMAINING["cosine"](2 * settings.periods * done)
        if step >= steps:
            return 0.0
        match settings:
            case schedulers.CosineWithRestarts():
                return _REMAINING["cosine"](elapsed * settings.cycles % length / length)
            case schedulers.Polynomial():
                return math.pow(1 - elapsed / length, settings.power)
            case schedulers.WarmupStableDecay():
                (decay,) = self.plan.schedule_steps
                return _REMAINING[settings.shape](max(0, step - (steps - decay)) / decay)
        return _REMAINING["linear"](elapsed / length)

    def _drops(self, settings: schedulers.Step, step: int) -> int:
        if settings.every:
            return self.plan.drop_every.count_in(step, seconds=0, epoch=0)
        return bisect.bisect_right(self.plan.schedule_steps, step)

    def _in_phases(self, settings: schedulers.Phases, elapsed: int) -> float:
        end = self.peak
        for phase, length in zip(settings.phases, self.plan.schedule_steps, strict=True):
            start = phase.start_lr.given(self.peak) if phase.start_lr else end
            end = phase.end_lr.given(self.peak) if phase.end_lr else start
            if elapsed < length:
                return end + (start - end) * _REMAINING[phase.shape](elapsed / length)
            elapsed -= length
        return end


@dataclass
class PlateauState:
    """The one schedule with a memory. It follows torch's ReduceLROnPlateau."""

    drops: int = 0
    lowest: float | None = None
    stale: int = 0
    cooldown: int = 0

    def observe(self, cost: float, settings: schedulers.Plateau) -> None:
        """`cost` is the metric, negated if higher is better."""
        bar = (
            math.inf if self.lowest is None else self.lowest - abs(self.lowest) * settings.threshold
        )
        if math.isfinite(cost) and cost < bar:
            self.lowest, self.stale = cost, 0
        else:
            self.stale += 1
        if self.cooldown:
            self.cooldown, self.stale = self.cooldown - 1, 0
        if self.stale > settings.patience:
            self.drops, self.cooldown, self.stale = self.drops + 1, settings.cooldown, 0
