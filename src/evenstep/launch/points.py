"""The points of a sweep: each is validated, identified and given a folder before any starts."""

import gc
import hashlib
import json
import multiprocessing
import os
import re
import signal
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from evenstep.compose.app import App
from evenstep.config import yaml_files
from evenstep.config.credentials import shareable_overrides
from evenstep.config.data import BuiltInData
from evenstep.config.job import Job, Predecessor, Submission, key_of, recorded_arguments
from evenstep.config.layout import make_layout
from evenstep.config.user_code import targets_of
from evenstep.errors import UsageError
from evenstep.launch.jobs import import_from, warm_up
from evenstep.launch.ranks import describe_death
from evenstep.masking import masked
from evenstep.processes import START_METHOD, exit_with_parent
from evenstep.runs.claim import raise_objections, unused_sibling
from evenstep.runs.folder import RunFolder
from evenstep.runs.slurm import Ticket
from evenstep.sweep.definition import Sweep
from evenstep.sweep.grid import Choice

# A local sweep's jobs share the data of the process that they are forked from.


_FEWEST_JOBS = 3
"""Two load it side by side in the same time."""


def reading_of(job: Job) -> str:
    """The task and a pretrained model's tokenizer have a say in how files are read."""
    settings = job.settings
    return repr((settings.data, settings.task, getattr(settings.model, "pretrained", None)))


def watch_for_hazards() -> Callable[[], bool]:
    """Gives a test that nothing has come up since which a fork would break or share.

    That is a thread, an open file with its position, a process, or a GPU's driver.
    """
    import torch

    if START_METHOD != "fork":
        return lambda: False
    before = _held()
    return lambda: _held() <= before and not torch.cuda.is_initialized()


def _held() -> set[str]:
    held = {thread.name for thread in Path("/proc/self/task").iterdir()}
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            held.add(str(descriptor.readlink()))
    with suppress(OSError):
        held |= {*Path(f"/proc/self/task/{os.getpid()}/children").read_text("utf-8").split()}
    return held


def share_data(jobs: Sequence[Job]) -> None:
    """That of the most jobs. The others load their own."""
    import torch

    from evenstep.train.experiment import keep_for_forks

    able = list(filter(_survives_fork, jobs)) if START_METHOD == "fork" else []
    for reading, count in Counter(map(reading_of, able)).most_common(1):
        job = next(job for job in able if reading_of(job) == reading)
        if count >= _FEWEST_JOBS:
            _usual_threads()
            torch.set_num_threads(1)  # A fork after OpenMP has started its threads hangs.
            if job.submission:
                import_from(job.submission.code)
            with suppress(Exception, SystemExit):  # Each job then finds the error, and records it.
                keep_for_forks(job.settings)
            sys.stdout.flush()
            gc.freeze()


def restore_threads() -> None:
    """For jobs that are forked from here and are not told their number of threads."""
    import torch

    if torch.get_num_threads() != _usual_threads():
        torch.set_num_threads(_usual_threads())


@cache
def _usual_threads() -> int:
    """As they were at the first call."""
    import torch

    return torch.get_num_threads()


def _survives_fork(job: Job) -> bool:
    """Of other data, that is known only once it has been loaded for the run id."""
    is_known = job.submission is not None and job.submission.data_survives_fork
    return is_known or isinstance(job.settings.data, BuiltInData)


# Finds the run ids of a sweep's jobs.
#
# An id depends on the data. That is loaded in a child, so that what it starts, such as threads,
# does not enter the process that the jobs are forked from.


Identified = Job | UsageError | str
"""The job with its submission, what is wrong with its settings, or a traceback."""


def identify(jobs: Sequence[Job], earlier: Sequence[Job], is_preview: bool) -> list[Identified]:
    """Jobs that will be compared with `earlier` ones get the code that those got."""
    if not jobs:
        return []
    warm_up(*(job.settings for job in jobs))
    share_data(jobs)
    context: Any = multiprocessing.get_context(START_METHOD)
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_send_identified, args=(jobs, earlier, is_preview, sender))
    child.start()
    sender.close()
    try:
        found: list[Identified] = receiver.recv()
    except EOFError:
        child.join()
        found = [describe_death("The process that loads the data", child.exitcode)] * len(jobs)
    finally:
        child.kill()
        child.join()
    _check_same_data([job for job in found if isinstance(job, Job)], earlier)
    return found


def _send_identified(
    jobs: Sequence[Job], earlier: Sequence[Job], is_preview: bool, pipe: Connection
) -> None:
    import torch

    from evenstep.train.experiment import Preparer
    from evenstep.train.finding import Finder
    from evenstep.train.inheritance import inherit
    from evenstep.train.memory import fitted
    from evenstep.train.summary import report_edits

    exit_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    known = {targets_of(job.settings): job.submission.code for job in earlier if job.submission}
    torch.set_num_threads(1)
    preparer, finder, edits, is_harmless = Preparer(), Finder(), list[str](), watch_for_hazards()
    found: dict[int, Identified] = {}
    objections: dict[str, tuple[str, ...]] = {"": ()}
    # Those that share their data follow each other, so that it is loaded once.
    for index, job in sorted(enumerate(jobs), key=lambda pair: repr(pair[1].settings.data)):
        if code := known.get(targets_of(job.settings)):
            import_from(code)
        try:
            experiment = preparer.prepare(job.settings, code)
            survives_fork = is_harmless()
            experiment.check_model()
            if job.settings.hardware.device_memory:
                fitted(experiment)
            run = finder.find(experiment)
            edits += [] if is_preview else finder.renew(experiment, run)
            # These depend only on the data and the weights, which most jobs share.
            shared = repr((reading_of(job), job.settings.init, job.settings.model))
            if not job.settings.fresh and run.folder.holds_work():
                shared = ""
            elif shared not in objections:
                objections[shared] = inherit(experiment, None).objections
        except UsageError as error:
            found[index] = error
        except (Exception, SystemExit):
            found[index] = masked(traceback.format_exc())
        else:
            submission = Submission(
                run.run_id,
                experiment.fingerprints,
                experiment.code,
                experiment.plan,
                experiment.key,
                experiment.inputs.values,
                str(run.folder.path),
                run.predecessor,
                survives_fork,
            )
            found[index] = replace(
                job,
                submission=submission,
                objections=(*job.objections, *experiment.objections, *objections[shared]),
            )
    report_edits(list(dict.fromkeys(edits)))
    sys.stdout.flush()
    pipe.send([found[index] for index in range(len(jobs))])


def _check_same_data(jobs: Sequence[Job], earlier: Sequence[Job]) -> None:
    from evenstep.train.inputs import ENCODING

    seen: dict[str, str] = {}
    for job in (*earlier, *jobs):
        assert job.submission
        fingerprint = job.submission.fingerprints.data + job.submission.values.get(ENCODING, "")
        if seen.setdefault(reading_of(job), fingerprint) != fingerprint:
            raise UsageError(
                "The data has changed since this search began, so its trials cannot be compared. "
                "The same command starts a search on the new data."
            )


# A folder for each job of a sweep, also where several are one experiment on different layouts.


def assign_folders(jobs: Mapping[Choice, Job]) -> dict[Choice, RunFolder]:
    """Of jobs with the very same settings, only the first gets one."""
    twins: dict[Path, dict[str, Choice]] = {}
    for choice, job in jobs.items():
        assert job.submission
        path = Path(job.submission.folder)
        stored = json.dumps(job.settings.stored(), sort_keys=True)
        twins.setdefault(path, {}).setdefault(stored, choice)
    variants_in = cache(_layout_variants)
    folders: dict[Choice, RunFolder] = {}
    for path, sharing in twins.items():
        variants = variants_in(path.parent).get(path.name, [])
        folders |= _share_out(path, variants, {choice: jobs[choice] for choice in sharing.values()})
    return {choice: _checked(folders[choice], jobs[choice]) for choice in jobs if choice in folders}


def _share_out(
    path: Path, variants: list[Path], jobs: dict[Choice, Job]
) -> dict[Choice, RunFolder]:
    """A job goes back to a folder that ran its layout, whichever sweep that was part of."""
    if len(jobs) > 1 and any(job.settings.run_dir for job in jobs.values()):
        raise UsageError(
            f"run_dir={path} is one run's folder, and {len(jobs)} jobs would share it. "
            "Set root instead."
        )
    common = set.intersection(*map(set, jobs))
    existing = [RunFolder(p) for p in (path, *variants) if RunFolder(p).config.exists()]
    folders = {}
    for choice, job in jobs.items():
        own = [text for text in choice if text not in common]
        keys = [key_of(text) for text in own or job.arguments if own or "hardware" in key_of(text)]
        can_move = keys and not job.settings.run_dir and (own or not path.exists())
        found = next((f for f in existing if can_move and _agrees(f, job, keys)), None)
        folders[choice] = found or RunFolder(path.with_name(path.name + _suffix(own)))
        existing = [folder for folder in existing if folder != folders[choice]]
    return folders


def _layout_variants(parent: Path) -> dict[str, list[Path]]:
    """By run id. The siblings that `fresh` makes end in a number, and are not among them."""
    variants: dict[str, list[Path]] = {}
    for path in sorted(parent.glob("*-*")):
        if not path.name.rpartition("-")[2].isdecimal():
            variants.setdefault(path.name.partition("-")[0], []).append(path)
    return variants


def _agrees(folder: RunFolder, job: Job, keys: Sequence[str]) -> bool:
    try:
        theirs = yaml_files.read_mapping(folder.config)
    except UsageError:
        return False
    ours = job.settings.stored()
    return all(_value(theirs, key) == _value(ours, key) is not None for key in keys)


def _value(tree: Any, key: str) -> Any:
    for name in key.split("."):
        tree = tree.get(name) if isinstance(tree, dict) else None
    return tree.get("name") if isinstance(tree, dict) else tree


def _checked(folder: RunFolder, job: Job) -> RunFolder:
    assert job.submission
    folder = unused_sibling(folder) if job.settings.fresh else folder
    if folder.contents() and folder.owner() != job.submission.run_id:
        raise UsageError(f"{folder.shown()} does not hold the run that it is named after. Move it.")
    if not job.settings.checkpoint.copy_to:  # Otherwise the job looks for the run there first.
        raise_objections(job.objections, folder)
    return folder


def _suffix(overrides: list[str]) -> str:
    text = ",".join(override.lstrip("+").removeprefix("hardware.") for override in overrides)
    if not re.fullmatch(r"[\w.,=-]{0,80}", text):
        text = "layout=" + hashlib.sha256(text.encode()).hexdigest()[:8]
    # Not `=`, which would have to be quoted in run_dir=... and init.path=...
    return text and "-" + text.replace("=", "_").replace(",", "-")


# The points of a sweep: each validated, identified and given a folder, before any starts.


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
