"""A run's learning rate at each step. The schedules' shapes are in `config/schedulers.py`."""

import math
from dataclasses import dataclass

from evenstep.config import schedulers
from evenstep.config.plan import Plan


@dataclass(frozen=True)
class Schedule:
    """The learning rate as a pure function of the number of updates done."""

    settings: schedulers.Scheduler
    peak: float
    plan: Plan

    def rate(self, step: int, plateau_drops: int = 0) -> float:
        """Returns the learning rate of update `step`, counted from 0."""
        if step < (warmup := self.plan.warmup_steps):
            start = self.settings.start_lr.given(self.peak)
            return start + (self.peak - start) * step / warmup
        return self.settings.rate(step, self.peak, self.plan, plateau_drops)


@dataclass
class PlateauState:
    """What `scheduler=plateau` remembers of the validations, like torch's ReduceLROnPlateau."""

    drops: int = 0
    lowest: float | None = None
    stale: int = 0
    cooldown: int = 0

    def observe(self, cost: float, settings: schedulers.Plateau) -> None:
        """Counts one validation. `cost` is its metric, negated if higher is better."""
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
