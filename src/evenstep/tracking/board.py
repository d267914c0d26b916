"""A sweep's progress: a line for each job that ends and, in a terminal, a live table."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from evenstep.config.wording import out_of
from evenstep.runs.folder import RunFolder
from evenstep.runs.metrics import last_training_row
from evenstep.runs.result import AT_RUNG, Status
from evenstep.runs.status import RunState
from evenstep.tracking.logs import format_metrics, format_number, is_terminal

if TYPE_CHECKING:
    from rich.live import Live
    from rich.table import Table

log = logging.getLogger(__name__)

_ORDER = ("finished", "diverged", "failed", "paused", "interrupted", "running", "queued")


def tally(counts: Mapping[Status, int]) -> str:
    return ", ".join(f"{n:,} {status}" for status in _ORDER if (n := counts.get(Status(status))))


class Board:
    def __init__(self, jobs: Mapping[RunFolder, tuple[str, int | None]]) -> None:
        """Each job with its label and its number of steps."""
        self._jobs = jobs
        self._states: dict[RunFolder, RunState] = {}
        self._counts: Counter[Status] = Counter()
        self._live: Live | None = None

    def update(self, states: Sequence[RunState], quietly: bool = False) -> None:
        for state in states:
            before = self._states.get(state.folder)
            self._states[state.folder] = state
            self._counts[state.status] += 1
            self._counts.subtract([before.status] if before else [])
            if not quietly and before and before.status.is_active and not state.status.is_active:
                self._report_end(state)
        if not quietly and is_terminal():
            with suppress(OSError):
                self._draw()

    def close(self) -> None:
        if self._live:
            with suppress(OSError):
                self._live.stop()

    def _report_end(self, state: RunState) -> None:
        total = f"{len(self._jobs):,}"
        ended = sum(count for status, count in self._counts.items() if not status.is_active)
        numbers = format_metrics(state.result.metrics, "val/") if state.result else ""
        if state.status is not Status.FINISHED:
            numbers = f"at step {state.step:,}" + f"  {numbers}" * (state.detail == AT_RUNG)
        label = self._jobs[state.folder][0]
        log.info(
            "%s/%s  %-8s  %s  %s", f"{ended:>{len(total)},}", total, state.status, label, numbers
        )

    def _draw(self) -> None:
        from rich.console import Console
        from rich.live import Live

        if self._live is None:
            # No thread redraws it: a job forked while one held the console would hang.
            console = Console(soft_wrap=True)
            self._live = Live(console=console, auto_refresh=False, transient=True)
            self._live.start()
        self._live.update(self._table(rows=max(1, self._live.console.height - 6)), refresh=True)

    def _table(self, rows: int) -> "Table":
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        caption = tally(self._counts)
        table = Table(box=None, caption=caption, caption_justify="left", caption_style="bold")
        table.add_column("running", overflow="fold")
        table.add_column("", width=12)
        for title in ("step", "loss"):
            table.add_column(title, justify="right", no_wrap=True)
        running = [state for state in self._states.values() if state.status is Status.RUNNING]
        for state in running[:rows]:
            (label, steps), row = self._jobs[state.folder], last_training_row(state.folder.metrics)
            loss = format_number(row["train/loss"]) if row else ""
            table.add_row(
                Text(label), ProgressBar(steps, state.step), out_of(state.step, steps), loss
            )
        return table
