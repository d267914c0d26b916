"""Starts a job's ranks on this machine, or takes the seat that torchrun has given this process."""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from evenstep.config.settings import Settings
from evenstep.errors import UsageError
from evenstep.processes import PAUSE_SIGNALS, START_METHOD, Seat, exit_with_parent

Report = Callable[[Any], None]
Work = Callable[[Seat, Report], bool]
"""Runs on each rank, reports to the parent as it goes, and returns whether it succeeded."""

_GRACE_SECONDS = 10.0
"""How long the others may take to notice a rank's failure and record it."""


def torchrun_seat() -> Seat | None:
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR")
    if not all(name in os.environ for name in names):
        return None
    rank, size, local_rank = (int(os.environ[name]) for name in names[:3])
    return Seat(rank, size, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", size)))


def settle_hardware(settings: Settings, seat: Seat | None) -> Settings:
    """Fill in `hardware.nodes` and `hardware.devices` with what will really run."""
    hardware = settings.hardware
    actual = {"nodes": 1, "devices": hardware.devices or 1}
    if seat:
        actual = {"nodes": seat.size // seat.local_size, "devices": seat.local_size}
    for key, count in actual.items():
        if (asked := getattr(hardware, key)) not in (None, count):
            fix = (
                f"torchrun started {count}. Leave the setting out, or make the two agree"
                if seat
                else f"start the command on each node with torchrun --nnodes={asked}"
            )
            raise UsageError(f"hardware.{key}={asked}: {fix}.")
    return settings.model_copy(update={"hardware": hardware.model_copy(update=actual)})


@dataclass
class LocalRanks:
    """The parent of a job's ranks. It never computes, so that forking from it is safe."""

    count: int
    reports: list[Any] = field(default_factory=list)
    death: str | None = None
    """How the first rank died that did not end by itself."""
    _processes: list[BaseProcess] = field(default_factory=list)

    def run(self, work: Work, pending_signals: list[int]) -> None:
        context: Any = multiprocessing.get_context(START_METHOD)
        pipes: list[Connection] = []
        with tempfile.TemporaryDirectory(prefix="evenstep-") as folder:
            try:
                with _signals_held():
                    for rank in range(self.count):
                        seat = Seat(rank, self.count, rank, self.count, f"file://{folder}/store")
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
        running = dict(enumerate(self._processes))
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
                    self.death = _describe_death(rank, code)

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
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    sys.exit(0 if work(seat, pipe.send) else _FAILED)


@contextmanager
def _signals_held() -> Iterator[None]:
    """Children inherit the mask, and lift it once their own handlers are in place."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, PAUSE_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _describe_death(rank: int, code: int) -> str:
    if code > 0:
        return f"rank {rank} exited with code {code}"
    hint = ", which is how the system ends a process when memory runs out" * (
        -code == signal.SIGKILL
    )
    return f"rank {rank} was killed by {signal.Signals(-code).name}{hint}"
