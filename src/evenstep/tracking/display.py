"""Progress on the console: a bar in a terminal, and plain lines elsewhere."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from evenstep.config.fields import in_bytes
from evenstep.config.plan import Plan
from evenstep.config.sections import Log
from evenstep.config.wording import clock, out_of
from evenstep.runs.metrics import Row
from evenstep.tracking.logs import FILE_ONLY, format_metrics, format_number, is_terminal

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 0.2
_PACE_WINDOW = 50
"""Refreshes over which throughput and time left are averaged."""


class Meters(NamedTuple):
    peak_memory: Callable[[], int]
    busy_seconds: float | None
    """What a sample would take, if all devices ran at their peak."""


class Display:
    def __init__(self, plan: Plan, settings: Log, meters: Meters) -> None:
        self._plan, self._meters = plan, meters
        self._losses: deque[float] = deque(maxlen=settings.window)
        self._marks: deque[tuple[float, float, float]] = deque(maxlen=_PACE_WINDOW)
        self._bar = (
            _Bar(plan.steps) if is_terminal() and settings.level in ("debug", "info") else None
        )

    def step(self, row: Row, is_recorded: bool) -> None:
        """Called on every step."""
        self._losses.append(row["train/loss"])
        now = time.monotonic()
        is_stale = not self._marks or now - self._marks[-1][0] > _REFRESH_SECONDS
        if not is_stale and not is_recorded:
            return
        status = [
            f"loss {format_number(sum(self._losses) / len(self._losses))}",
            f"lr {row['train/lr']:.3g}",
            *self._pace(now, row),
        ]
        if is_recorded:
            extra = FILE_ONLY if self._bar else None
            log.info("%s  %s", self._position(row), "  ".join(status), extra=extra)
        if is_stale:
            self._marks.append((now, row["step"], row["samples"]))
            if self._bar:
                self._bar.show(row["step"], "  ".join(status))

    def evaluation(self, row: Row, split: str, is_best: bool) -> None:
        metrics = format_metrics(row, f"{split}/")
        log.info("%s  %s%s", self._position(row), metrics, "  (best)" * is_best)

    def close(self) -> None:
        if self._bar:
            self._bar.close()

    def _position(self, row: Row) -> str:
        steps = self._plan.steps
        return f"step {out_of(row['step'], steps):>{len(out_of(steps or 0, steps))}}"

    def _pace(self, now: float, row: Row) -> list[str]:
        """By the wall clock, so that evaluating and saving count towards the time left."""
        if not self._marks:
            return []
        then, step, samples = self._marks[0]
        speed, unit = (row["samples"] - samples) / (now - then), "samples"
        busy = speed * (self._meters.busy_seconds or 0)
        if "tokens" in row and (tokens := self._plan.data.tokens_per_sample):
            speed, unit = speed * tokens, "tokens"
        left = (
            ((self._plan.steps or row["step"]) - row["step"]) * (now - then) / (row["step"] - step)
        )
        parts = {
            f"{speed:,.{0 if speed >= 100 else 1}f} {unit}/s": True,
            f"{clock(math.ceil(left))} left": left > 0,
            f"MFU {busy:.1%}": busy,
            f"peak {in_bytes(self._meters.peak_memory())}": True,
        }
        return [text for text, applies in parts.items() if applies]


class _Bar:
    def __init__(self, steps: int | None) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn
        from rich.table import Column

        # No thread redraws it: a data worker forked while one held the console would hang.
        self._progress = Progress(
            BarColumn(bar_width=None, table_column=Column(ratio=1, max_width=40)),
            TextColumn("{task.completed:,}" + "/{task.total:,}" * bool(steps), style="bold"),
            TextColumn("{task.description}", markup=False),
            console=Console(soft_wrap=True),
            auto_refresh=False,
            transient=True,
        )
        self._task = self._progress.add_task("", total=steps)

    def show(self, step: float, status: str) -> None:
        with suppress(OSError):
            self._progress.update(self._task, completed=step, description=status)
            self._progress.start()
            self._progress.refresh()

    def close(self) -> None:
        with suppress(OSError):
            self._progress.stop()
