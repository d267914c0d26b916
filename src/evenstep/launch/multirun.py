"""Runs or previews a sweep, and sums it up at its end."""

import hashlib
import logging
import os
import shlex
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from evenstep.compose.app import App
from evenstep.compose.composer import explaining_errors
from evenstep.compose.sources import PRIMARY
from evenstep.config.hardware import Slurm
from evenstep.config.wording import as_argument, counted
from evenstep.errors import UsageError
from evenstep.launch.dispatcher import Dispatcher, overview
from evenstep.launch.jobs import JobFailedError
from evenstep.launch.plugins import SweeperTask, run_with_stock_launcher
from evenstep.launch.points import Placement, Point, label_of, place
from evenstep.launch.ranks import external_rank
from evenstep.launch.slurm import resources_of
from evenstep.launch.trials import Trials, check_trials
from evenstep.report.comparison import Question
from evenstep.report.writing import PAGE, compare, write_report
from evenstep.runs.folder import shown
from evenstep.runs.metrics import rank
from evenstep.runs.result import Status
from evenstep.runs.status import RunState, survey
from evenstep.sweep.definition import Sweep, define_sweep, names_a_sweep
from evenstep.sweep.grid import Range
from evenstep.tracking.board import tally
from evenstep.tracking.logs import format_number

log = logging.getLogger(__name__)


# What a sweep says at its end.


_LEADERS = 5


def conclude(placement: Placement, states: Sequence[RunState], is_complete: bool) -> None:
    pairs = list(zip(placement.points, states, strict=True))
    unplaced = placement.refused | placement.crashed
    counts = Counter(state.status for state in states) + Counter({Status.FAILED: len(unplaced)})
    never_started = sum(not state.folder.path.exists() for state in states)
    counts -= Counter({Status.INTERRUPTED: never_started})
    parts = filter(None, [tally(counts), never_started and f"{never_started:,} not started"])
    log.info("\n%s.", ", ".join(map(str, parts)))

    for text in dict.fromkeys(placement.crashed.values()):
        log.error("%s", text.rstrip())
    for choice, text in unplaced.items():
        log.info("Failed: %s\n  %s", label_of(choice), text.strip().splitlines()[-1])
    for point, state in pairs:
        if state.status is Status.FAILED:
            log.info("Failed: %s\n  %s\n  %s", point.label, state.detail, shown(point.folder.log))
        if state.unsent:
            log.info("Not uploaded: %s\n  %s", point.label, state.unsent)
    # Failed jobs do not keep the others from being compared.
    has_ended = is_complete or all(s.status.is_final or s.status is Status.FAILED for s in states)
    is_reported = has_ended and len(states) > 1 and not any(s.status.is_active for s in states)
    _show_leaders(pairs, 1 if is_reported else _LEADERS)

    if states:
        common = Path(os.path.commonpath([state.folder.path for state in states]))
        where = shlex.quote(as_argument(shown(common)))
        if is_reported:
            # Named after its runs, so that another sweep's report stays.
            names = repr(sorted(state.folder.path.name for state in states))
            _report(states, common / f"report-{hashlib.sha256(names.encode()).hexdigest()[:6]}")
        if any(state.status.is_active for state in states):
            log.info(
                "Follow with `evenstep status %s`; stop with `evenstep cancel %s`.", where, where
            )
        else:
            log.info("The runs are in %s.", where)
    if not is_complete or counts[Status.FAILED]:
        log.info("The same command does what is left.")


def _report(states: Sequence[RunState], out: Path) -> None:
    """Without the figures, which would take longer than a small sweep does."""
    try:
        comparison = compare((state.folder for state in states), Question())
        log.info("\n%s\n", write_report(comparison, out, with_figures=False))
    except UsageError as error:
        log.warning("There is no report: %s", error)
    else:
        log.info("The report is %s. `evenstep report` also draws figures.", shown(out / PAGE))


def _show_leaders(pairs: Sequence[tuple[Point, RunState]], count: int) -> None:
    evals = {point.job.settings.eval.metric: point.job.settings.eval for point, _ in pairs}
    if len(evals) != 1:
        return
    ((metric, settings),) = evals.items()

    def score(state: RunState) -> float | None:
        is_finished = state.status is Status.FINISHED
        return state.result.metrics.get(metric) if state.result and is_finished else None

    standings = rank([(p.configuration, score(s)) for p, s in pairs], settings.higher_is_better)
    for position, standing in enumerate(standings[:count]):
        spread = "" if standing.sd is None else f", SD {standing.sd:.2g}"
        seeds = f"n = {len(standing.values)}"
        if standing.lacking:
            seeds += f" of {len(standing.values) + standing.lacking}"
        numbers = f"{metric} {format_number(standing.mean)}{spread}, {seeds}"
        name = label_of(standing.configuration)
        log.info("%s %s%s", "     " if position else "Best:", numbers, f": {name}" * bool(name))


# `-m`, and a single run that goes to Slurm.


def multirun(app: App, is_single: bool = False) -> int:
    """The exit code."""
    if external_rank():
        raise UsageError("Sweeps and Slurm jobs start their own ranks. Leave torchrun or srun out.")
    config = None if names_a_sweep(app.overrides) else app.hydra_config_if_set(app.overrides)
    if config and config.hydra.runtime.choices["hydra/sweeper"] != "basic":
        return _hand_over_to_sweeper(app)
    sweep, config = read_sweep(app)
    if config is None:
        return _run(app, sweep, None, is_single)
    with explaining_errors():
        HydraConfig.instance().set_config(config)
        callbacks = Callbacks(config)
    callbacks.on_multirun_start(config=config, config_name=PRIMARY)
    is_ours = config.hydra.runtime.choices["hydra/launcher"] == "evenstep"
    code = _run(app, sweep, None if is_ours else config, is_single)
    callbacks.on_multirun_end(config=config, config_name=PRIMARY)
    return code


def read_sweep(app: App) -> tuple[Sweep, DictConfig | None]:
    """With Hydra's config, if the user has set something of Hydra's own."""
    sweep = define_sweep(app)
    config = app.hydra_config_if_set(list(sweep.fixed))
    if config is not None:
        if (sweeper := config.hydra.runtime.choices["hydra/sweeper"]) != "basic":
            raise UsageError(f"hydra/sweeper={sweeper} chooses its own points. Leave it out here.")
        params = config.hydra.sweeper.params or {}
        sweep = define_sweep(app, [f"{key}={values}" for key, values in params.items()])
    return sweep, config


def _run(app: App, sweep: Sweep, stock_config: DictConfig | None, is_single: bool) -> int:
    stock = partial(run_with_stock_launcher, app, stock_config) if stock_config else None
    dispatcher = Dispatcher(sweep.size(), stock)
    if sweep.search or sweep.halving:
        trials = Trials(app, sweep, dispatcher)
        trials.run()
        placement, is_complete = trials.placement, trials.is_complete
        states = survey([point.folder for point in placement.points], needs_slurm=False)
    else:
        placement = place(app, sweep, sweep.choices())
        for note in dict.fromkeys(note for point in placement.points for note in point.job.notes):
            log.info("Note: %s", note)
        for message in placement.superseded():
            log.warning("%s", message)
        states = dispatcher.run(placement.points) if placement.points else []
        is_complete = all(state.status.is_final or state.status.is_active for state in states)
    is_uploaded = dispatcher.upload(placement.points, states)
    conclude(placement, states, is_complete)
    bad = {Status.FAILED, Status.DIVERGED} if is_single else {Status.FAILED}
    if not is_uploaded:
        return 1
    return int(bool(placement.crashed or placement.refused or bad & {s.status for s in states}))


def _hand_over_to_sweeper(app: App) -> int:
    """Another sweeper chooses the points, and calls a launcher with them."""
    try:
        app.hydra.multirun(PRIMARY, SweeperTask(app), app.overrides)
    except JobFailedError as error:
        log.error("A job failed: %s", error)
        return 1
    return 0


# `evenstep plan` for a sweep: its jobs and where each stands. Nothing is started or written.


def preview(app: App) -> tuple[Any, str]:
    """As a JSON value, and in words."""
    sweep, _ = read_sweep(app)
    is_adaptive = sweep.search or sweep.halving
    placement = (
        check_trials(app, sweep, is_preview=True)
        if is_adaptive
        else place(app, sweep, sweep.choices(), is_preview=True)
    )
    for text in placement.crashed.values():
        raise UsageError(f"A job's own code fails before it can be planned:\n{text.rstrip()}")
    numbers, lines = _search(sweep) if sweep.search else _grid(placement, sweep)
    if halving := sweep.halving:
        rungs = ", ".join(map(str, halving.rungs))
        lines.append(f"At {rungs} of the run, the best 1 in {halving.factor:g} go on.")
    in_slurm = [p for p in placement.points if isinstance(p.job.settings.hardware, Slurm)]
    lines += [f"From Slurm: {text}." for text in dict.fromkeys(map(resources_of, in_slurm))]
    notes = dict.fromkeys(note for point in placement.points for note in point.job.notes)
    return numbers, "\n".join(
        [*lines, *(f"Note: {note}" for note in (*notes, *placement.superseded()))]
    )


def _grid(placement: Placement, sweep: Sweep) -> tuple[Any, list[str]]:
    points = placement.points
    states = survey([point.folder for point in points], needs_slurm=False)
    jobs, lines, width = [], [], max(len(point.label) for point in points)
    for point, state in zip(points, states, strict=True):
        plan, status = point.submission.plan, state.status if point.folder.contents() else "new"
        place = {"run_id": point.submission.run_id, "run_dir": str(point.folder.path)}
        jobs.append({"overrides": point.choice, **plan.numbers(), **place, "status": status})
        steps = counted(plan.steps, "step") if plan.steps else counted(plan.epochs or 0, "epoch")
        lines.append(f"{point.label:<{width}}  {steps:>12}  {point.folder.shown()}  {status}")
    counts = [point.submission.plan.steps or 0 for point in points]
    total = f" In full, they have {counted(sum(counts), 'step')}." if all(counts) else ""
    # With halving, which of the paused jobs resume is decided by their scores.
    actions = f"{counted(len(points), 'job')}." if sweep.halving else overview(states)
    return jobs, [*lines, actions + total]


def _search(sweep: Sweep) -> tuple[Any, list[str]]:
    assert sweep.search
    trials, seeds = sweep.search.trials, len(sweep.choices())
    lines = [
        f"A {sweep.search.method} search: {counted(trials, 'trial')} × {counted(seeds, 'seed')} "
        f"= {counted(sweep.size(), 'job')}, over"
    ]
    for key, span in sweep.space.items():
        if isinstance(span, Range):
            kind = "whole numbers" if span.is_integer else "numbers"
            lines.append(f"  {key}: {kind} from {span.low:g} to {span.high:g}" + ", log" * span.log)
        else:
            lines.append(f"  {key}: {', '.join(span)}")
    return {"method": sweep.search.method, "trials": trials, "jobs": sweep.size()}, lines
