"""Finding a run's folder and taking it, without ever touching another run's result."""

import itertools
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from evenstep.config.settings import Settings
from evenstep.errors import UsageError
from evenstep.runs import uploads
from evenstep.runs.checkpoints import remove_own
from evenstep.runs.folder import RunFolder
from evenstep.runs.lock import Lock

_DRAFT = re.compile(
    r"\.(.+\.[0-9a-f]{8}|config.yaml|metrics.jsonl|inputs.json|model.safetensors|checkpoints"
    r"|preprocessing|inspect|link|copy|export|roll-call|inputs-.+)\.partial"
)
"""Matches what a killed start can leave. A run_dir may also hold the user's own files."""


def folder_of(settings: Settings, identifier: str) -> RunFolder:
    return RunFolder(Path(settings.run_dir or Path(settings.root, settings.name, identifier)))


class RunLock:
    """The right to write to one run folder."""

    def __init__(
        self, settings: Settings, folder: RunFolder, check: Callable[[RunFolder], None]
    ) -> None:
        """`check` refuses a folder that holds anything but this run."""
        self.folder = folder
        with explaining_unwritable(settings):
            if settings.fresh:
                self.folder = _take_sibling(self.folder)
            check(self.folder)
            path = self.folder.path
            self._created = [folder for folder in (path, *path.parents) if not folder.exists()]
            path.mkdir(parents=True, exist_ok=True)
            self._lock = Lock(self.folder.lock, f"The run in {self.folder.shown()}")
        self.is_new = not self.folder.contents()
        if not self.is_new:
            check(self.folder)  # Another may have been quicker.
        for leftover in filter(lambda draft: _DRAFT.fullmatch(draft.name), path.iterdir()):
            is_folder = leftover.is_dir() and not leftover.is_symlink()
            shutil.rmtree(leftover) if is_folder else leftover.unlink(missing_ok=True)

    def discard(self) -> None:
        """Remove all that this start has made. Only for a folder that was new."""
        remove_own(self.folder.checkpoints)
        uploads.forget(self.folder)
        for path in (*self.folder.contents(), self.folder.lock):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        for folder in self._created:
            with suppress(OSError):  # Another run may have moved in.
                folder.rmdir()

    def release(self) -> None:
        self._lock.release()


def raise_objections(objections: Sequence[str], folder: RunFolder) -> None:
    """Refuses a new run. One that an earlier version accepted is never locked out."""
    if objections and not folder.holds_work():
        raise UsageError("\n".join(objections))


def unused_sibling(folder: RunFolder) -> RunFolder:
    """The folder itself, if no run is in it."""
    if not folder.contents() and not folder.lock.exists():
        return folder
    siblings = (folder.path.with_name(f"{folder.path.name}-{n}") for n in itertools.count(2))
    return RunFolder(next(sibling for sibling in siblings if not sibling.exists()))


@contextmanager
def explaining_unwritable(settings: Settings) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        key = "run_dir" if settings.run_dir else "root"
        raise UsageError(
            f"{key}={getattr(settings, key)}: {error.filename or 'it'} cannot be written "
            f"({error.strerror}). Choose another place."
        ) from None


def _take_sibling(folder: RunFolder) -> RunFolder:
    while (sibling := unused_sibling(folder)) != folder:
        with suppress(FileExistsError):
            sibling.path.mkdir()
            break
    return sibling
