"""A run's learning rate at each step. The schedules' shapes are in `config/schedulers.py`."""

import math
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, SupportsFloat

from evenstep.config import schedulers
from evenstep.config.plan import Plan
from evenstep.config.targets import bind
from evenstep.errors import UsageError

_TRIED_STEPS = 1000


@dataclass(frozen=True)
class Schedule:
    """The learning rate as a pure function of the number of updates done."""

    settings: schedulers.Scheduler
    peak: float
    plan: Plan

    def rate(self, step: int, plateau_drops: int = 0) -> float:
        """Returns the learning rate of update `step`, counted from 0."""
        peak = self.peak * self._own.share(step) if self._own else self.peak
        if step < (warmup := self.plan.warmup_steps):
            start = self.settings.start_lr.given(self.peak)
            return start + (peak - start) * step / warmup
        return self.settings.rate(step, peak, self.plan, plateau_drops)

    def check(self) -> None:
        """Tries a user's function on steps from all over the run."""
        if not (own := self._own):
            return
        total = self.plan.steps or _TRIED_STEPS
        steps = [*range(0, total, math.ceil(total / _TRIED_STEPS)), total - 1]
        shares = [own.share(step) for step in steps]
        for step, share in zip(reversed(steps), reversed(shares), strict=True):
            if (again := own.share(step)) != share:
                raise own.error(
                    f"returns {share:g} and then {again:g} for step {step}, so a resumed run would "
                    "differ. Let it depend on its arguments alone."
                )

    @cached_property
    def _own(self) -> "_OwnSchedule | None":
        if not isinstance(self.settings, schedulers.CustomScheduler):
            return None
        function = bind("scheduler", self.settings, supplied=2)
        return _OwnSchedule(self.settings.target, function, self.plan.steps)


@dataclass(frozen=True)
class _OwnSchedule:
    """The function of `scheduler=custom`."""

    target: str
    function: Callable[[int, int | None], Any]
    steps: int | None

    def share(self, step: int) -> float:
        expected = "It is called as f(step, steps), and returns a share of the peak rate from 0 up."
        try:
            share = self.function(step, self.steps)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            where = f", at {place.filename}:{place.lineno}" * (place.filename != __file__)
            if self.steps is None:
                expected += (
                    " Over a stream of unknown length steps is None. To have it, give "
                    "train.duration in steps, or set train.samples_per_epoch."
                )
            problem = f"fails for step {step}{where} ({type(error).__name__}: {error})"
            raise self.error(f"{problem}. {expected}") from error
        is_number = isinstance(share, SupportsFloat) and not getattr(share, "ndim", 0)
        if not is_number or not 0 <= float(share) < math.inf:
            raise self.error(f"returns {share!r:.80} for step {step}. {expected}")
        return float(share)

    def error(self, problem: str) -> UsageError:
        return UsageError(f"scheduler._target_={self.target} {problem}")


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
