"""The points of a sweep: each validated, identified and given a folder, before any starts."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from evenstep.compose.app import App
from evenstep.config.credentials import shareable_overrides
from evenstep.config.job import Job, Predecessor, Submission, recorded_arguments
from evenstep.config.layout import make_layout
from evenstep.errors import UsageError
from evenstep.launch.folders import assign_folders
from evenstep.launch.identify import identify
from evenstep.runs.folder import RunFolder
from evenstep.runs.ticket import Ticket
from evenstep.sweep.definition import Sweep
from evenstep.sweep.grid import Choice


@dataclass(frozen=True)
class Point:
    choice: Choice
    """The overrides that set it apart from the sweep's other points."""
    job: Job

    @property
    def label(self) -> str:
        return label_of(self.choice) or self.job.settings.name

    @property
    def configuration(self) -> Choice:
        return without_seed(self.choice)

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(str(self.job.settings.run_dir)))

    @property
    def submission(self) -> Submission:
        assert self.job.submission
        return self.job.submission

    def ticket_for(self, launch: Path) -> Ticket:
        relative = os.path.relpath(launch, self.folder.path)
        return Ticket(launch=relative, arguments=recorded_arguments(self.job))

    def with_hardware(self, **changes: object) -> "Point":
        hardware = self.job.settings.hardware.model_copy(update=changes)
        return replace(self, job=_updated(self.job, hardware=hardware))


@dataclass
class Placement:
    points: list[Point] = field(default_factory=list)
    refused: dict[Choice, str] = field(default_factory=dict)
    """Bad settings, with the message."""
    crashed: dict[Choice, str] = field(default_factory=dict)
    """The user's code raised before the run had an id. With the traceback."""

    def superseded(self) -> list[str]:
        """Returns a message for each change that makes new runs of stored ones."""
        by_change: dict[str, list[Predecessor]] = {}
        for point in self.points:
            if (earlier := point.submission.predecessor) and not point.folder.contents():
                by_change.setdefault(earlier.changes, []).append(earlier)
        return [first.explain(len(others)) for first, *others in by_change.values()]

    def require_valid(self) -> None:
        if not self.refused:
            return
        (choice, message), *others = self.refused.items()
        where = f"With {label_of(choice)}: " if choice else ""
        more = f"\n{len(others):,} more of the jobs cannot start either." if others else ""
        raise UsageError(f"{where}{message}{more}")


def label_of(choice: Choice) -> str:
    return " ".join(text.lstrip("+") for text in shareable_overrides(choice))


def without_seed(choice: Choice) -> Choice:
    return tuple(text for text in choice if not text.lstrip("+").startswith("seed="))


def place(
    app: App,
    sweep: Sweep,
    choices: Sequence[Choice],
    earlier: Sequence[Point] | None = None,
    is_preview: bool = False,
) -> Placement:
    """One point with bad settings refuses them all, unless a search is under way with `earlier`."""
    placement, jobs = Placement(), {}
    for choice in choices:
        try:
            job = app.job(sweep.overrides(choice))
            make_layout(job.settings)
            jobs[choice] = _in_wandb_group(job, sweep)
        except UsageError as error:
            placement.refused[choice] = str(error)
    if earlier is None:
        placement.require_valid()
    found = identify(list(jobs.values()), [point.job for point in earlier or ()], is_preview)
    for choice, outcome in zip(list(jobs), found, strict=True):
        if isinstance(outcome, Job):
            jobs[choice] = outcome
        else:
            failures = placement.refused if isinstance(outcome, UsageError) else placement.crashed
            failures[choice] = str(outcome)
            del jobs[choice]
    if earlier is None:
        placement.require_valid()
    for choice, folder in assign_folders(jobs).items():
        job = _updated(jobs[choice], run_dir=str(folder.path), fresh=False)
        placement.points.append(Point(choice, job))
    return placement


def _in_wandb_group(job: Job, sweep: Sweep) -> Job:
    """The name stays the same when a sweep is repeated or extended."""
    keys = sorted({axis.name for axis in sweep.axes})
    if job.settings.wandb.group or not (sweep.name or keys):
        return job
    group = sweep.name or "-".join([job.settings.name] * ("experiment" not in keys) + keys)
    return _updated(job, wandb=job.settings.wandb.model_copy(update={"group": group[:120]}))


def _updated(job: Job, **settings: object) -> Job:
    return replace(job, settings=job.settings.model_copy(update=settings))
