"""Finding a run's folder and taking it, without ever touching another run's result."""

import itertools
import shlex
import shutil
from contextlib import suppress
from pathlib import Path

from evenstep.config.identity import Fingerprints, deciding_settings, differences, run_id
from evenstep.config.settings import Settings
from evenstep.errors import UsageError, listing
from evenstep.runs.folder import RunFolder
from evenstep.runs.lock import RunLock
from evenstep.runs.result import Result, Status


def folder_of(settings: Settings, identifier: str) -> RunFolder:
    return RunFolder(Path(settings.run_dir or Path(settings.root, settings.name, identifier)))


class Claim:
    """The right to write to one run folder."""

    def __init__(self, settings: Settings, fingerprints: Fingerprints) -> None:
        identifier = run_id(settings, fingerprints)
        self.folder = folder_of(settings, identifier)
        key = "run_dir" if settings.run_dir else "root"
        try:
            if settings.fresh:
                self.folder = _unused_sibling(self.folder)
            path = self.folder.path
            self._created = [folder for folder in (path, *path.parents) if not folder.exists()]
            path.mkdir(parents=True, exist_ok=True)
            self._lock = RunLock(self.folder.lock)
        except OSError as error:
            raise UsageError(
                f"{key}={getattr(settings, key)}: {self.folder.path} cannot be written "
                f"({error.strerror}). Choose another place."
            ) from None
        self.is_new = not self.folder.contents()
        if not self.is_new and self.folder.owner() != identifier:
            if self.folder.owner() is None:
                self.folder.lock.unlink()
            self.release()
            raise UsageError(_explain_occupied(self.folder, settings, fingerprints))

    def outcome(self) -> Result | None:
        """The result, if the run has nothing left to do."""
        result = self.folder.read_result()
        if result and result.status is Status.FINISHED and self.folder.weights.exists():
            return result
        return result if result and result.status is Status.DIVERGED else None

    def discard(self) -> None:
        """Remove all that this start has made. Only for a folder that was new."""
        for path in (*self.folder.contents(), self.folder.lock):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        for folder in self._created:
            with suppress(OSError):  # Another run may have moved in.
                folder.rmdir()

    def release(self) -> None:
        self._lock.release()


def _unused_sibling(folder: RunFolder) -> RunFolder:
    if not folder.contents() and not folder.lock.exists():
        return folder
    for number in itertools.count(2):
        sibling = folder.path.with_name(f"{folder.path.name}-{number}")
        with suppress(FileExistsError):
            sibling.mkdir()
            break
    return RunFolder(sibling)


def _explain_occupied(folder: RunFolder, settings: Settings, now: Fingerprints) -> str:
    if folder.owner() is None:
        names = listing(path.name for path in folder.contents())
        return (
            f"{folder.shown()} is not an Evenstep run, and its {names} would be overwritten. "
            "Choose another run_dir."
        )
    changes = []
    with suppress(UsageError):
        before = deciding_settings(folder.read_settings())
        changes = differences(before, deciding_settings(settings))
    if result := folder.read_result():
        others = {
            "the data has changed": result.data_fingerprint != now.data,
            "the code of a _target_ has changed": result.code_fingerprint != now.code,
            "the content of init.path has changed": result.init_fingerprint != now.init,
        }
        changes += [phrase for phrase, changed in others.items() if changed]
    return (
        f"{folder.shown()} holds another run: {'; '.join(changes) or 'its id differs'}.\n"
        "To start anew, choose another run_dir or add fresh=true. To go on from that run with "
        f"these settings, also add init.path={shlex.quote(folder.shown())} init.load=all."
    )
