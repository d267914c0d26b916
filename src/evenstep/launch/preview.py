"""`evenstep plan` for a sweep: its jobs and where each stands. Nothing is started or written."""

from typing import Any

from evenstep.compose.app import App
from evenstep.config.hardware import Slurm
from evenstep.config.wording import counted
from evenstep.errors import UsageError
from evenstep.launch.dispatcher import overview
from evenstep.launch.multirun import read_sweep
from evenstep.launch.points import Placement, place
from evenstep.launch.slurm_submit import resources_of
from evenstep.launch.trials import check_trials
from evenstep.runs.status import survey
from evenstep.sweep.definition import Sweep
from evenstep.sweep.ranges import Range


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
