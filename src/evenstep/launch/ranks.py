"""Starts a job's ranks on this machine, and watches over them."""

import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from evenstep.launch.signals import signals_held
from evenstep.processes import START_METHOD, Seat, exit_with_parent, talk_over_loopback

log = logging.getLogger(__name__)

Report = Callable[[Any], None]
Work = Callable[[Seat, Report], bool]
"""Runs on each rank, reports to the parent as it goes, and returns whether it succeeded."""

_GRACE_SECONDS = 10.0
"""How long the others may take to notice a rank's failure and record it."""
_STOPPED = "Rank %d is stopped, and the others wait until parallel.timeout. To go on: kill -CONT %d"


@dataclass
class LocalRanks:
    """The parent of a job's ranks. It never computes, so that forking from it is safe."""

    count: int
    given: Seat | None = None
    """For a single child, which is one of the ranks that srun has started."""
    reports: list[Any] = field(default_factory=list)
    death: str | None = None
    """How the first rank died that did not end by itself."""
    _processes: list[BaseProcess] = field(default_factory=list)

    def run(self, work: Work, pending_signals: list[int]) -> None:
        context: Any = multiprocessing.get_context(START_METHOD)
        pipes: list[Connection] = []
        with tempfile.TemporaryDirectory(prefix="evenstep-") as folder:
            try:
                with signals_held():
                    for rank in range(self.count):
                        seat = Seat(rank, self.count, rank, self.count, f"file://{folder}/store")
                        seat = self.given or seat
                        receiver, sender = context.Pipe(duplex=False)
                        process = context.Process(target=_be_rank, args=(work, seat, sender))
                        process.start()
                        sender.close()
                        pipes.append(receiver)
                        self._processes.append(process)
                for number in pending_signals:
                    self.forward(number)
                self._supervise(pipes)
            finally:
                for running in self._processes:
                    running.kill()
                    running.join()

    def forward(self, number: int) -> None:
        for process in self._processes:
            if process.pid and process.exitcode is None:
                with suppress(ProcessLookupError):
                    os.kill(process.pid, number)

    def _supervise(self, pipes: list[Connection]) -> None:
        deadline = float("inf")
        running = dict(enumerate(self._processes, start=self.given.rank if self.given else 0))
        stopped: set[int] = set()
        while running and time.monotonic() < deadline:
            # With a time limit, since a dead rank's data workers can hold its pipes open.
            wait([*pipes, *(process.sentinel for process in running.values())], timeout=0.5)
            ended = {rank: p.exitcode for rank, p in running.items() if p.exitcode is not None}
            self._receive(pipes)
            for rank, code in ended.items():
                del running[rank]
                if code:
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
                if code not in (0, _FAILED) and not self.death:
                    self.death = describe_death(f"rank {rank}", code)
            before, stopped = stopped, {rank for rank, p in running.items() if _is_stopped(p)}
            if deadline < float("inf") and stopped == running.keys():
                return
            for rank in stopped - before:
                log.warning(_STOPPED, rank, running[rank].pid)

    def _receive(self, pipes: list[Connection]) -> None:
        for pipe in list(pipes):
            try:
                while pipe.poll():
                    self.reports.append(pipe.recv())
            except EOFError:
                pipes.remove(pipe)


_FAILED = 86
"""The exit code of a rank that has reported its own failure."""


def _be_rank(work: Work, seat: Seat, pipe: Connection) -> None:
    exit_with_parent()
    if seat.shared_folder:
        talk_over_loopback()
    sys.exit(0 if work(seat, pipe.send) else _FAILED)


def _is_stopped(process: BaseProcess) -> bool:
    if process.pid and hasattr(os, "waitid"):
        with suppress(ChildProcessError):
            return bool(os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT))
    return False


def describe_death(who: str, code: int) -> str:
    if code > 0:
        return f"{who} exited with code {code}"
    hint = ", which is how the system ends a process when memory runs out" * (
        -code == signal.SIGKILL
    )
    return f"{who} was killed by {signal.Signals(-code).name}{hint}"
