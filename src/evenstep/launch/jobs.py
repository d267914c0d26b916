"""Runs one job to its end, in this process or in ranks of its own."""

import gc
import logging
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from evenstep.config.job import Job
from evenstep.config.layout import make_layout
from evenstep.config.optimizers import Adam, Lion, Muon
from evenstep.config.settings import Settings
from evenstep.errors import UsageError
from evenstep.launch.ranks import LocalRanks, Report
from evenstep.launch.seats import given_seat, settle_hardware
from evenstep.launch.signals import PauseSignals
from evenstep.processes import Seat
from evenstep.runs.folder import RunFolder
from evenstep.runs.result import PEER_FAILED, Ending, Status
from evenstep.tracking.logs import log_to_console, log_to_file

if TYPE_CHECKING:
    from evenstep.engine.world import World

log = logging.getLogger(__name__)

Task = Callable[["World", PauseSignals, Report], Ending]

_ALL_OF_TORCH = ("evenstep.engine.parallel.fsdp", "torch._dynamo")


@dataclass(frozen=True)
class Outcome:
    ending: Ending
    reports: list[Any]
    signals: list[int]

    @property
    def folder(self) -> RunFolder | None:
        return next((report for report in self.reports if isinstance(report, RunFolder)), None)


def check_launch(job: Job) -> Job:
    """The checks that need to know the number of ranks. Nothing heavy is imported yet."""
    settings = settle_hardware(job.settings, given_seat())
    make_layout(settings)
    return replace(job, settings=settings)


def run_job(job: Job, isolate: bool = False) -> Outcome:
    job = check_launch(job)
    return run_on_ranks(partial(_train, job, time.monotonic()), job.settings, isolate)


def run_on_ranks(
    task: Task, settings: Settings, isolate: bool = False, pausable: bool = True
) -> Outcome:
    """With `isolate`, even one rank gets a process of its own, which takes its state with it.

    Unless the task is `pausable`, signals end it as they would any program.
    """
    seat = given_seat()
    ranks = LocalRanks(1 if seat else settings.hardware.devices or 1, seat)
    if seat or ranks.count > 1:
        _set_up_torch()
    signals = PauseSignals(ranks.forward)
    with signals if pausable else nullcontext():
        if ranks.count == 1 and not isolate:
            _import_for_good("evenstep.training.run")
            _work(task, settings, signals, seat or Seat(), ranks.reports.append)
        else:
            warm_up(settings)
            ranks.run(partial(_work_as_child, task, settings), signals.received)
    return _conclude(ranks, signals.received)


def warm_up(*settings: Settings, for_any_job: bool = False) -> None:
    """Import once what every process forked from this one would import."""
    _set_up_torch()
    needs_all = for_any_job or any(map(_needs_all_of_torch, settings))
    _import_for_good("evenstep.training.run", *_ALL_OF_TORCH * needs_all)


def _import_for_good(*modules: str) -> None:
    """Out of the garbage collector's sight. It would walk all of torch's objects time and again,
    and in a forked child copy their pages by touching them."""
    gc.disable()
    try:
        for module in modules:
            import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def _needs_all_of_torch(settings: Settings) -> bool:
    """Its compiler takes as long to import as the rest, and all of its optimizers import that."""
    is_plain = (settings.hardware.devices or 1) == 1 and settings.compile.scope == "none"
    return not (is_plain and isinstance(settings.optimizer, Adam | Lion | Muon))


def _set_up_torch() -> None:
    # Hides DDP's remark that looking for unused parameters found none.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # The usual way to ask for a GPU starts the driver, which a forked child then cannot use.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")


def _train(
    job: Job, started: float, world: "World", signals: PauseSignals, report: Report
) -> Ending:
    from evenstep.inputs.tracing import TRACER
    from evenstep.training.run import Launcher, Run

    with TRACER.apart():  # From what an earlier run of this process has read.
        return Run(job, world, Launcher(started, signals.first, on_folder=report)).execute()


def _work_as_child(task: Task, settings: Settings, seat: Seat, report: Report) -> bool:
    # Never restored: a late signal must not reach the parent's handlers, which a fork inherits.
    signals = PauseSignals().__enter__()
    return _work(task, settings, signals, seat, report)


def _work(
    task: Task, settings: Settings, signals: PauseSignals, seat: Seat, report: Report
) -> bool:
    from evenstep.engine.world import join, leave
    from evenstep.training.failures import report_failure

    log_to_console(settings.log.rank_level if seat.rank else settings.log.level, seat.rank)
    try:
        ending = task(join(seat, settings), signals, report)
    except UsageError as error:
        report(error)
        return False
    except Exception as error:
        ending = report_failure(error, seat.rank, seat.size, seat.shared_folder)
    report(ending)
    if ending.status is Status.FAILED:
        return False
    leave()
    return True


def _conclude(ranks: LocalRanks, signals: list[int]) -> Outcome:
    """One ending from all that the ranks reported. A cause goes before its consequences."""
    endings = [report for report in ranks.reports if isinstance(report, Ending)]
    refusals = [report for report in ranks.reports if isinstance(report, UsageError)]
    failures = [ending.reason for ending in endings if ending.status is Status.FAILED]
    causes = [
        *map(str, refusals),
        ranks.death,
        *(r for r in failures if r != PEER_FAILED),
        *failures,
    ]
    cause = next(filter(None, causes), None)
    outcome = Outcome(Ending(Status.FAILED, cause) if cause else endings[0], ranks.reports, signals)
    folder = outcome.folder
    if cause and cause != PEER_FAILED and folder:
        folder.record_failure(cause)
    if ranks.death:
        with ExitStack() as logging_to:
            if folder and folder.log.exists():
                with suppress(OSError):
                    logging_to.enter_context(log_to_file(folder.log, 0))
            log.error("The run failed: %s.", ranks.death)
    if refusals:
        raise refusals[0]
    return outcome
