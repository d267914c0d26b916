"""Runs jobs on this machine, each in a process of its own with its own cores or GPUs."""

import logging
import multiprocessing
import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

from evenstep.config.hardware import Hardware
from evenstep.errors import UsageError
from evenstep.launch.jobs import run_submitted
from evenstep.launch.points import Point, share_data
from evenstep.launch.ranks import describe_death
from evenstep.launch.signals import PauseSignals, defer_signals, signals_held
from evenstep.processes import START_METHOD, exit_with_parent, usable_cores
from evenstep.tracking.logs import FILE_ONLY, capture_output, log_to_file

log = logging.getLogger(__name__)


# This machine's cores and GPUs, lent to jobs.


@dataclass(frozen=True)
class Slot:
    cores: list[int]
    gpus: list[str]
    threads: int
    """For each of the job's ranks."""
    is_pinned: bool
    gpu_share: Fraction

    def enter(self) -> None:
        """In the job's process, before it computes."""
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus)
        if self.is_pinned and self.cores and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, self.cores)


def visible_gpus() -> list[str]:
    import torch

    count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (
        [name.strip() for name in listed.split(",")][:count]
        if listed
        else list(map(str, range(count)))
    )


class Slots:
    def __init__(self, sweep_size: int) -> None:
        """Threads follow the size of the whole sweep and not what is left of it. So a resumed job
        gets as many as before, which exact resume needs."""
        self._sweep_size = sweep_size
        self._cores, self._gpus = usable_cores(), visible_gpus()
        self._free_cores = list(self._cores)
        self._gpu_loads = dict.fromkeys(self._gpus, Fraction())
        self._lent = 0

    def check(self, hardware: Hardware) -> None:
        gpus, devices = len(self._gpus), hardware.devices or 1
        if self._gpus_for(hardware) > gpus:
            raise UsageError(
                f"hardware={hardware.name} hardware.devices={devices} needs more GPUs than the "
                f"{gpus} that torch sees here. Use fewer, hardware=cpu or hardware=slurm_gpu."
            )

    def take(self, hardware: Hardware) -> Slot | None:
        gpus, devices = self._gpus_for(hardware), hardware.devices or 1
        fitting = len(self._cores) // devices
        if gpus:
            fitting = len(self._gpus) // gpus * hardware.jobs_per_gpu
        together = max(1, min(fitting, self._sweep_size, hardware.jobs_at_once or fitting))
        share = len(self._cores) // together
        threads = (
            hardware.threads or _asked_threads() or max(1, share // devices - hardware.workers)
        )
        # A GPU never waits for cores: if they are too few, GPU jobs share them all.
        cores = share if gpus else min(len(self._cores), devices * (threads + hardware.workers))
        is_full = hardware.jobs_at_once is not None and self._lent >= hardware.jobs_at_once
        gpu_share, loads = Fraction(1, hardware.jobs_per_gpu), self._gpu_loads
        free_gpus = sorted(
            (gpu for gpu in loads if loads[gpu] + gpu_share <= 1), key=loads.__getitem__
        )
        if is_full or gpus > len(free_gpus) or cores > len(self._free_cores):
            return None
        # Pinned, small sweeps that run side by side would all crowd onto the first cores.
        is_pinned = 2 * together * cores > len(self._cores) or hardware.pin != "none"
        slot = Slot(self._free_cores[:cores], free_gpus[:gpus], threads, is_pinned, gpu_share)
        del self._free_cores[:cores]
        for gpu in slot.gpus:
            loads[gpu] += gpu_share
        self._lent += 1
        return slot

    def give_back(self, slot: Slot) -> None:
        self._free_cores = sorted(self._free_cores + slot.cores)
        for gpu in slot.gpus:
            self._gpu_loads[gpu] -= slot.gpu_share
        self._lent -= 1

    def _gpus_for(self, hardware: Hardware) -> int:
        wants_gpus = hardware.device == "gpu" or (hardware.device == "auto" and self._gpus)
        return (hardware.devices or 1) if wants_gpus else 0


def _asked_threads() -> int | None:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() else None


# Runs jobs on this machine, each in a process of its own with its own cores or GPUs.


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
