"""Lets the command that began a run finish it, although a default has changed since."""

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from evenstep.config.identity import settings_id
from evenstep.config.job import Job
from evenstep.config.optimizers import Muon
from evenstep.errors import UsageError
from evenstep.runs.folder import RunFolder

_SETTING = "optimizer.split"


def as_begun(job: Job) -> Job:
    """Returns the job with the Muon split of its unfinished run, unless the command chooses one.

    A finished run is left alone, so that its result never passes for that of the present default.
    """
    settings, optimizer = job.settings, job.settings.optimizer
    if not isinstance(optimizer, Muon) or optimizer.split == "matrices":
        return job
    place = Path(settings.run_dir or Path(settings.root, settings.name))
    if settings.fresh or _SETTING in str(job.arguments) or not place.is_dir():
        return job
    muon = optimizer.model_copy(update={"split": "matrices"})
    earlier = settings.model_copy(update={"optimizer": muon})
    folders = [RunFolder(place)] if settings.run_dir else _unfinished(place, place.stat().st_mtime)
    for folder in filter(_is_unfinished, folders):
        with suppress(UsageError):
            if settings_id(folder.read_settings()) == settings_id(earlier):
                note = (
                    f"Run {folder.owner()} began with {_SETTING}=matrices, and goes on with that. "
                    f"For Muon's usual recipe, start a new run with {_SETTING}=hidden."
                )
                return replace(job, settings=earlier, notes=(*job.notes, note))
    return job


@lru_cache(1)
def _unfinished(parent: Path, changed_at: float) -> list[RunFolder]:
    """Returns the runs that had the split by default. A sweep's jobs share one look at them."""
    folders = filter(_is_unfinished, map(RunFolder, parent.iterdir()))
    return [folder for folder in folders if _has_earlier_split(folder)]


def _has_earlier_split(folder: RunFolder) -> bool:
    with suppress(UsageError):
        return getattr(folder.read_settings().optimizer, "split", None) == "matrices"
    return False


def _is_unfinished(folder: RunFolder) -> bool:
    with suppress(UsageError):
        if (result := folder.read_result()) and not result.status.is_final:
            return _SETTING not in str(result.arguments) and folder.holds_work()
    return False
