"""Runs a sweep and sums it up at its end, or previews it for `evenstep plan`."""

import hashlib
import logging
import os
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from evenstep.compose.app import App
from evenstep.compose.composer import explaining_errors
from evenstep.compose.hydra_internals import PRIMARY, hydra_callbacks
from evenstep.config.hardware import Slurm
from evenstep.config.wording import as_argument, counted
from evenstep.errors import UsageError
from evenstep.launch.dispatcher import Dispatcher, overview
from evenstep.launch.jobs import Launched
from evenstep.launch.launchers import Launchers
from evenstep.launch.points import Point, PreparedPoints, label_of, prepare_points
from evenstep.launch.ranks import external_rank
from evenstep.launch.slurm import resources_of
from evenstep.launch.sweepers import run_sweeper
from evenstep.launch.trials import Trials, check_trials
from evenstep.report.comparison import Question
from evenstep.report.writing import PAGE, compare, write_report
from evenstep.runs.folder import shown
from evenstep.runs.metrics import rank
from evenstep.runs.result import Status
from evenstep.runs.status import RunState, survey
from evenstep.sweep.definition import Sweep, define_sweep, names_a_sweep
from evenstep.sweep.grid import Range
from evenstep.tracking.display import format_counts
from evenstep.tracking.logs import format_number

log = logging.getLogger(__name__)


def multirun(app: App, is_single: bool = False) -> Launched:
    """Runs a sweep, or a single run that goes to Slurm."""
    if external_rank():
        raise UsageError("Sweeps and Slurm jobs start their own ranks. Leave torchrun or srun out.")
    config = None if names_a_sweep(app.overrides) else app.hydra_config_if_set(app.overrides)
    if config and config.hydra.runtime.choices["hydra/sweeper"] != "basic":
        return run_sweeper(app)
    sweep, config = read_sweep(app)
    if config is None:
        return _run_sweep(app, sweep, None, is_single)
    with explaining_errors():
        HydraConfig.instance().set_config(config)
        callbacks = hydra_callbacks(config)
    callbacks.on_multirun_start(config=config, config_name=PRIMARY)
    launched = _run_sweep(app, sweep, config, is_single)
    callbacks.on_multirun_end(config=config, config_name=PRIMARY)
    return launched


def read_sweep(app: App) -> tuple[Sweep, DictConfig | None]:
    """Returns the sweep, and Hydra's config if the user has set something of Hydra's own."""
    sweep = define_sweep(app)
    config = app.hydra_config_if_set(list(sweep.fixed))
    if config is not None:
        if (sweeper := config.hydra.runtime.choices["hydra/sweeper"]) != "basic":
            raise UsageError(f"hydra/sweeper={sweeper} chooses its own points. Leave it out here.")
        params = config.hydra.sweeper.params or {}
        sweep = define_sweep(app, [f"{key}={values}" for key, values in params.items()])
    return sweep, config


def _run_sweep(app: App, sweep: Sweep, config: DictConfig | None, is_single: bool) -> Launched:
    dispatcher = Dispatcher(Launchers(app, config, sweep.size()))
    if sweep.search or sweep.halving:
        trials = Trials(app, sweep, dispatcher)
        trials.run()
        prepared, is_complete = trials.prepared, trials.is_complete
        states = survey([point.folder for point in prepared.points], needs_slurm=False)
    else:
        prepared = prepare_points(app, sweep, sweep.combinations())
        for note in dict.fromkeys(note for point in prepared.points for note in point.job.notes):
            log.info("Note: %s", note)
        for message in prepared.superseded():
            log.warning("%s", message)
        states = dispatcher.run(prepared.points) if prepared.points else []
        is_complete = all(state.status.is_final or state.status.is_active for state in states)
    is_uploaded = dispatcher.upload(prepared.points, states)
    _summarise(prepared, states, is_complete)
    bad = {Status.FAILED, Status.DIVERGED} if is_single else {Status.FAILED}
    has_failed = prepared.crashed or prepared.refused or bad & {s.status for s in states}
    return Launched(1 if has_failed or not is_uploaded else 0, [state.folder for state in states])


# The summary at the end


_LEADERS = 5


def _summarise(prepared: PreparedPoints, states: Sequence[RunState], is_complete: bool) -> None:
    pairs = list(zip(prepared.points, states, strict=True))
    unprepared = prepared.refused | prepared.crashed
    counts = Counter(state.status for state in states) + Counter({Status.FAILED: len(unprepared)})
    never_started = sum(not state.folder.path.exists() for state in states)
    counts -= Counter({Status.INTERRUPTED: never_started})
    parts = filter(
        None, [format_counts(counts), never_started and f"{never_started:,} not started"]
    )
    log.info("\n%s.", ", ".join(map(str, parts)))

    for text in dict.fromkeys(prepared.crashed.values()):
        log.error("%s", text.rstrip())
    for combination, text in unprepared.items():
        log.info("Failed: %s\n  %s", label_of(combination), text.strip().splitlines()[-1])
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
    """Writes the report without figures, which would take longer than a small sweep does."""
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


# The preview


def preview_sweep(app: App) -> tuple[Any, str]:
    """Returns a sweep's jobs and their states, as a JSON value and in words. It starts nothing."""
    sweep, _ = read_sweep(app)
    is_adaptive = sweep.search or sweep.halving
    prepared = (
        check_trials(app, sweep, is_preview=True)
        if is_adaptive
        else prepare_points(app, sweep, sweep.combinations(), is_preview=True)
    )
    for text in prepared.crashed.values():
        raise UsageError(f"A job's own code fails before it can be planned:\n{text.rstrip()}")
    numbers, lines = _preview_search(sweep) if sweep.search else _preview_grid(prepared, sweep)
    if halving := sweep.halving:
        rungs = ", ".join(map(str, halving.rungs))
        lines.append(f"At {rungs} of the run, the best 1 in {halving.factor:g} go on.")
    in_slurm = [p for p in prepared.points if isinstance(p.job.settings.hardware, Slurm)]
    lines += [f"From Slurm: {text}." for text in dict.fromkeys(map(resources_of, in_slurm))]
    notes = dict.fromkeys(note for point in prepared.points for note in point.job.notes)
    return numbers, "\n".join(
        [*lines, *(f"Note: {note}" for note in (*notes, *prepared.superseded()))]
    )


def _preview_grid(prepared: PreparedPoints, sweep: Sweep) -> tuple[Any, list[str]]:
    points = prepared.points
    states = survey([point.folder for point in points], needs_slurm=False)
    jobs, lines, width = [], [], max(len(point.label) for point in points)
    for point, state in zip(points, states, strict=True):
        plan, status = point.submission.plan, state.status if point.folder.contents() else "new"
        where = {"run_id": point.submission.run_id, "run_dir": str(point.folder.path)}
        jobs.append({"overrides": point.combination, **plan.numbers(), **where, "status": status})
        steps = counted(plan.steps, "step") if plan.steps else counted(plan.epochs or 0, "epoch")
        lines.append(f"{point.label:<{width}}  {steps:>12}  {point.folder.shown()}  {status}")
    counts = [point.submission.plan.steps or 0 for point in points]
    total = f" In full, they have {counted(sum(counts), 'step')}." if all(counts) else ""
    # With halving, which of the paused jobs resume is decided by their scores.
    actions = f"{counted(len(points), 'job')}." if sweep.halving else overview(states)
    return jobs, [*lines, actions + total]


def _preview_search(sweep: Sweep) -> tuple[Any, list[str]]:
    assert sweep.search
    trials, seeds = sweep.search.trials, len(sweep.combinations())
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
