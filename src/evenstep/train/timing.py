"""When to log, save and pause. Clocks and signals differ between ranks, so the ranks vote."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from evenstep.config.plan import Interval, Plan
from evenstep.parallel.world import World
from evenstep.runs.result import AT_RUNG
from evenstep.train.state import TrainState


class Agreement(NamedTuple):
    pause: str | None
    """The reason, if the run is to pause."""
    save: bool


class Timing:
    def __init__(
        self,
        plan: Plan,
        world: World,
        progress: TrainState,
        started: float,
        signal: Callable[[], str | None],
        pause_at: int | None,
    ) -> None:
        """`started` is the monotonic time of this start; `signal` names one that has arrived."""
        self.signal, self.pause_at = signal, pause_at
        self._world, self._started = world, started
        self._first_step, self._first_epoch = progress.step, progress.cursor.epoch
        self._stop_after = plan.stop_after
        self._logging = _Metronome(plan.log_every)
        self._saving = _Metronome(plan.checkpoint_every)

    def log_is_due(self, progress: TrainState) -> bool:
        return self._logging.tick(progress)

    def agree(self, progress: TrainState) -> Agreement:
        # Not before the first step, so that every start makes progress.
        step, limit = progress.step, self._stop_after
        done, epochs = step - self._first_step, progress.cursor.epoch - self._first_epoch
        is_over = done >= (limit.steps or math.inf) or epochs >= (limit.epochs or math.inf)
        is_over = is_over or self._is_past(limit.seconds)
        signalled, is_over, save = self._world.anyone(
            self.signal() is not None,
            done > 0 and is_over,
            done > 0 and self._saving.tick(progress),
        )
        if signalled:
            return Agreement(next(filter(None, self._world.gather(self.signal()))), save)
        if self.pause_at is not None and step >= self.pause_at:
            return Agreement(AT_RUNG, save)
        return Agreement("train.stop_after" if is_over else None, save)

    def _is_past(self, seconds: float | None) -> bool:
        return seconds is not None and time.monotonic() - self._started >= seconds


class _Metronome:
    def __init__(self, interval: Interval) -> None:
        self._interval, self._last = interval, time.monotonic()

    def tick(self, progress: TrainState) -> bool:
        if self._interval.seconds and time.monotonic() - self._last >= self._interval.seconds:
            self._last = time.monotonic()
            return True
        return self._interval.ends_at(progress.step, progress.ended_epoch)
