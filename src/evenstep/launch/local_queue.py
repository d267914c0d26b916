"""Runs jobs on this machine, each in a process of its own with its own cores or GPUs."""

import logging
import multiprocessing
import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

from evenstep.launch.points import Point
from evenstep.launch.ranks import describe_death
from evenstep.launch.sharing import share_data
from evenstep.launch.signals import PauseSignals, defer_signals, signals_held
from evenstep.launch.slots import Slot, Slots
from evenstep.launch.worker import run_submitted
from evenstep.processes import START_METHOD, exit_with_parent
from evenstep.tracking.logs import FILE_ONLY, capture_output, log_to_file

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 0.25


@dataclass(frozen=True)
class _Running:
    point: Point
    slot: Slot
    process: BaseProcess


class _Waiting:
    """A line for each kind of hardware, so that a turn looks at the first of each alone."""

    def __init__(self, points: Sequence[Point]) -> None:
        lines: dict[str, deque[tuple[int, Point]]] = {}
        for place, point in enumerate(points):
            lines.setdefault(repr(point.job.settings.hardware), deque()).append((place, point))
        self._lines = list(lines.values())

    def __bool__(self) -> bool:
        return bool(self._lines)

    def take(self, slots: Slots) -> tuple[Point, Slot] | None:
        """The earliest that fits."""
        for line in sorted(self._lines, key=lambda line: line[0][0]):
            if slot := slots.take(line[0][1].job.settings.hardware):
                point = line.popleft()[1]
                self._lines = [line for line in self._lines if line]
                return point, slot
        return None


class LocalQueue:
    def __init__(self, slots: Slots, on_change: Callable[[list[Point], list[Point]], None]) -> None:
        """`on_change` is called often, with the points that are running and those just ended."""
        self._slots, self._on_change = slots, on_change
        self._running: list[_Running] = []

    def run(self, points: Sequence[Point]) -> bool:
        """Whether it got through them. A signal pauses those that run and starts no more."""
        waiting, is_pausing = _Waiting(points), False
        share_data([point.job for point in points])
        with PauseSignals(self._forward) as signals:
            try:
                while self._running or (waiting and not signals.received):
                    if signals.received and not is_pausing:
                        is_pausing = True
                        log.info("Pausing on %s. A second Ctrl-C quits at once.", signals.first())
                    ended = self._reap()
                    with signals_held():
                        if not signals.received:
                            ended += self._start_what_fits(waiting)
                    self._on_change([running.point for running in self._running], ended)
                    if self._running:
                        wait([job.process.sentinel for job in self._running], _REFRESH_SECONDS)
            finally:
                for running in self._running:
                    running.process.kill()
        return not signals.received

    def _start_what_fits(self, waiting: _Waiting) -> list[Point]:
        """Returns those that were cancelled while they waited."""
        cancelled = []
        while taken := waiting.take(self._slots):
            point, slot = taken
            if point.folder.ticket.exists():
                context: Any = multiprocessing.get_context(START_METHOD)
                process = context.Process(target=_be_job, args=(point, slot))
                process.start()
                self._running.append(_Running(point, slot, process))
            else:
                self._slots.give_back(slot)
                cancelled.append(point)
        return cancelled

    def _reap(self) -> list[Point]:
        ended = [running for running in self._running if running.process.exitcode is not None]
        for running in ended:
            self._running.remove(running)
            self._slots.give_back(running.slot)
            point = running.point
            if code := running.process.exitcode:
                with suppress(OSError), log_to_file(point.folder.log, rank=0):
                    death = describe_death("its process", code)
                    log.error("The run failed: %s.", death, extra=FILE_ONLY)
                    point.folder.record_failure(death, point.submission)
            running.process.close()
            point.folder.ticket.unlink(missing_ok=True)
        return [running.point for running in ended]

    def _forward(self, number: int) -> None:
        for running in self._running:
            with suppress(ProcessLookupError):
                os.kill(running.process.pid or 0, number)


def _be_job(point: Point, slot: Slot) -> None:
    defer_signals()
    exit_with_parent()
    capture_output(point.folder.log)
    slot.enter()
    run_submitted(point.with_hardware(threads=slot.threads).job)
    sys.stdout.flush()
    os._exit(0)  # Without waiting for threads that the user's code has left running.
