"""Starts those points that need it, each where its hardware says, and waits for them."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property

from evenstep.config.hardware import Slurm
from evenstep.config.wording import counted
from evenstep.errors import UsageError
from evenstep.launch import slurm_submit
from evenstep.launch.local_queue import LocalQueue
from evenstep.launch.points import Point
from evenstep.launch.seats import settle_hardware
from evenstep.launch.slots import Slots
from evenstep.launch.tickets import Launch
from evenstep.remote.branches import Branches
from evenstep.remote.syncing import send_missing
from evenstep.runs import uploads
from evenstep.runs.result import Status
from evenstep.runs.slurm import SlurmError
from evenstep.runs.status import RunState, survey
from evenstep.tracking.board import Board

log = logging.getLogger(__name__)

_SLOWEST_POLL_SECONDS = 30


class Dispatcher:
    def __init__(self, sweep_size: int, stock: Callable[[Sequence[Point]], bool] | None) -> None:
        """`stock` stands in for the local queue if the user chose one of Hydra's launchers."""
        self._sweep_size, self._stock = sweep_size, stock
        self._branches = Branches()
        self.was_interrupted = False

    @cached_property
    def _slots(self) -> Slots:
        return Slots(self._sweep_size)

    def check(self, points: Sequence[Point]) -> None:
        for settings in (point.job.settings for point in points):
            hardware = settings.hardware
            if isinstance(hardware, Slurm) and self._stock:
                raise UsageError(
                    f"hardware={hardware.name} submits jobs itself. Leave hydra/launcher out, "
                    f"or use hardware={hardware.device} with it."
                )
            if isinstance(hardware, Slurm):
                slurm_submit.check_slurm(hardware)
            elif not self._stock:
                settle_hardware(settings, seat=None)
                self._slots.check(hardware)

    def run(self, points: Sequence[Point], wait_for_all: bool = False) -> list[RunState]:
        """Where each point stands afterwards."""
        self.check(points)
        for point in points:
            self._branches.reserve(point.job.settings.hub, point.folder)
        states = survey([point.folder for point in points])
        pairs = list(zip(points, states, strict=True))
        log.info("%s", overview(states))
        board = Board(
            {point.folder: (point.label, point.submission.plan.steps) for point in points}
        )
        with ExitStack() as cleanup:
            cleanup.callback(board.close)
            board.update(states, quietly=True)
            if needed := [
                (p, s) for p, s in pairs if not (s.status.is_final or s.status.is_active)
            ]:
                self._start(needed, board)
            awaited = [
                p for p in points if wait_for_all or getattr(p.job.settings.hardware, "wait", False)
            ]
            if awaited and not self.was_interrupted:
                self._wait(awaited, board)
        return survey([point.folder for point in points], needs_slurm=False)

    def upload(self, points: Sequence[Point], states: Sequence[RunState]) -> bool:
        """Makes the copies and pushes that stopped jobs still lack. Says if all have arrived."""
        has_arrived = True
        for point, state in zip(points, states, strict=True):
            if state.status.is_final or state.status is Status.PAUSED:
                if not self.was_interrupted:
                    send_missing(point.folder, point.job.settings, point.submission.run_id)
                has_arrived &= not uploads.has_failed(point.folder, point.job.settings)
        return has_arrived

    def _start(self, needed: list[tuple[Point, RunState]], board: Board) -> None:
        with Launch(needed[0][0]) as launch:
            mine = [point for point, state in needed if launch.reserve(point, state)]
            board.update(survey([point.folder for point in mine]), quietly=True)
            remote = [point for point in mine if isinstance(point.job.settings.hardware, Slurm)]
            local = [point for point in mine if not isinstance(point.job.settings.hardware, Slurm)]
            if remote:
                slurm_submit.submit(remote, launch.path)
            if local and self._stock:
                self.was_interrupted = not self._stock(local)
            elif local:

                def show(running: list[Point], ended: list[Point]) -> None:
                    folders = [point.folder for point in (*running, *ended)]
                    board.update(survey(folders, needs_slurm=False))

                self.was_interrupted = not LocalQueue(self._slots, show).run(local)

    def _wait(self, points: Sequence[Point], board: Board) -> None:
        folders, started = [point.folder for point in points], time.monotonic()
        try:
            while folders:
                try:
                    states = survey(folders)
                except SlurmError as error:
                    log.warning("%s Asking again.", str(error).splitlines()[0])
                else:
                    board.update(states)
                    folders = [state.folder for state in states if state.status.is_active]
                # Ever less often, to spare the controller.
                pause = min(1 + (time.monotonic() - started) / 30, _SLOWEST_POLL_SECONDS)
                time.sleep(pause if folders else 0)
        except KeyboardInterrupt:
            self.was_interrupted = True
            log.info("No longer waiting. The jobs go on; evenstep cancel stops them.")


def overview(states: Sequence[RunState]) -> str:
    """What the same command is about to do with each."""
    actions = dict.fromkeys(("done", "queued or running", "to resume", "to retry", "to start"), 0)
    for state in states:
        if state.status.is_final or state.status.is_active:
            actions["done" if state.status.is_final else "queued or running"] += 1
        elif state.status is Status.FAILED:
            actions["to retry"] += 1
        else:
            actions["to resume" if state.result else "to start"] += 1
    parts = [f"{count:,} {action}" for action, count in actions.items() if count]
    return f"{counted(len(states), 'job')}: {', '.join(parts)}."
