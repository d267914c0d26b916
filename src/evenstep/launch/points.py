"""The points of a sweep: each validated, identified and given a folder, before any starts."""

import hashlib
import json
import multiprocessing
import os
import re
import signal
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from evenstep.compose.app import App
from evenstep.config.job import Job, Submission, recorded_arguments
from evenstep.config.layout import make_layout
from evenstep.config.settings import Settings
from evenstep.errors import UsageError
from evenstep.launch.jobs import warm_up
from evenstep.launch.ranks import describe_death
from evenstep.processes import START_METHOD, exit_with_parent
from evenstep.runs.claim import check_vacant, folder_of, unused_sibling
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

    def require_valid(self) -> None:
        if not self.refused:
            return
        (choice, message), *others = self.refused.items()
        where = f"With {label_of(choice)}: " if choice else ""
        more = f"\n{len(others):,} more of the jobs cannot start either." if others else ""
        raise UsageError(f"{where}{message}{more}")


def label_of(choice: Choice) -> str:
    return " ".join(text.lstrip("+") for text in choice)


def without_seed(choice: Choice) -> Choice:
    return tuple(text for text in choice if not text.lstrip("+").startswith("seed="))


def place(app: App, sweep: Sweep, choices: Sequence[Choice], strict: bool = True) -> Placement:
    """If `strict`, one point with bad settings refuses them all."""
    placement, jobs = Placement(), {}
    for choice in choices:
        try:
            jobs[choice] = _validated(app.job(sweep.overrides(choice)))
        except UsageError as error:
            placement.refused[choice] = str(error)
    if strict:
        placement.require_valid()
    for (choice, job), found in zip(jobs.items(), _identify(list(jobs.values())), strict=True):
        if isinstance(found, Job):
            placement.points.append(Point(choice, _in_wandb_group(found, sweep, job.settings.name)))
        else:
            failures = placement.refused if isinstance(found, UsageError) else placement.crashed
            failures[choice] = str(found)
    if strict:
        placement.require_valid()
    placement.points = _with_folders(placement.points)
    return placement


def _validated(job: Job) -> Job:
    make_layout(job.settings)
    return job


def _identify(jobs: list[Job]) -> list[Job | UsageError | str]:
    """A run's id depends on its data. That is loaded in a child, so that the user's code and
    its threads never enter the process that the jobs are forked from."""
    if not jobs:
        return []
    warm_up()
    context: Any = multiprocessing.get_context(START_METHOD)
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_send_identified, args=(jobs, sender))
    child.start()
    sender.close()
    try:
        found: list[Job | UsageError | str] = receiver.recv()
    except EOFError:
        child.join()
        found = [describe_death("The process that loads the data", child.exitcode)] * len(jobs)
    finally:
        child.kill()
        child.join()
    return found


def _send_identified(jobs: list[Job], pipe: Connection) -> None:
    from evenstep.training.experiment import Preparer

    exit_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    preparer = Preparer()
    found: dict[int, Job | UsageError | str] = {}
    # Those that share their data follow each other, so that it is loaded once.
    for index, job in sorted(enumerate(jobs), key=lambda pair: repr(pair[1].settings.data)):
        try:
            experiment = preparer.prepare(job.settings)
            experiment.check_patterns()
        except UsageError as error:
            found[index] = error
        except (Exception, SystemExit):
            found[index] = traceback.format_exc()
        else:
            identity = experiment.run_id, experiment.fingerprints, experiment.code
            found[index] = replace(job, submission=Submission(*identity, experiment.plan))
    sys.stdout.flush()
    pipe.send([found[index] for index in range(len(jobs))])


def _in_wandb_group(job: Job, sweep: Sweep, experiment: str) -> Job:
    """The name stays the same when a sweep is repeated or extended."""
    keys = sorted({axis.name for axis in sweep.axes})
    if job.settings.wandb.group or not (sweep.name or keys):
        return job
    group = sweep.name or "-".join([experiment] * ("experiment" not in keys) + keys)
    return _updated(job, wandb=job.settings.wandb.model_copy(update={"group": group[:120]}))


def _with_folders(points: list[Point]) -> list[Point]:
    twins: dict[Path, list[Point]] = {}
    for point in points:
        path = folder_of(point.job.settings, point.submission.run_id).path
        twins.setdefault(path, []).append(point)
    folders = {}
    for path, sharing in twins.items():
        distinct = list({_as_stored(point.job.settings): point for point in sharing[::-1]}.values())
        if len(distinct) > 1 and distinct[0].job.settings.run_dir:
            raise UsageError(
                f"run_dir={path} is one run's folder, and {len(distinct)} jobs would share it. "
                "Set root instead."
            )
        common = set.intersection(*(set(point.choice) for point in distinct))
        for point in distinct:
            own = [text for text in point.choice if text not in common]
            folders[point.choice] = RunFolder(path.with_name(path.name + _suffix(own)))
    return [_moved_in(point, folders[point.choice]) for point in points if point.choice in folders]


def _moved_in(point: Point, folder: RunFolder) -> Point:
    settings = point.job.settings
    folder = unused_sibling(folder) if settings.fresh else folder
    check_vacant(folder, settings, point.submission.fingerprints)
    return replace(point, job=_updated(point.job, run_dir=str(folder.path), fresh=False))


def _suffix(overrides: list[str]) -> str:
    """For points that are the same experiment on different layouts."""
    text = ",".join(override.lstrip("+").removeprefix("hardware.") for override in overrides)
    if not re.fullmatch(r"[\w.,=-]{0,80}", text):
        text = hashlib.sha256(text.encode()).hexdigest()[:8]
    # Not `=`, which would have to be quoted in run_dir=... and init.path=...
    return text and "-" + text.replace("=", "_").replace(",", "-")


def _as_stored(settings: Settings) -> str:
    return json.dumps(settings.stored(), sort_keys=True)


def _updated(job: Job, **settings: object) -> Job:
    return replace(job, settings=job.settings.model_copy(update=settings))
