"""One command's hold on the run folders that it has queued."""

import secrets
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from evenstep.inputs.record import Inputs
from evenstep.launch.points import Point
from evenstep.runs.claim import explaining_unwritable
from evenstep.runs.files import write_text
from evenstep.runs.folder import RunFolder
from evenstep.runs.lock import Lock, LockedError
from evenstep.runs.status import RunState
from evenstep.runs.ticket import Ticket


class Launch:
    """A folder beside the runs. Its lock keeps the tickets valid, and submitit's files go in it."""

    def __init__(self, first: Point) -> None:
        name = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(3)}"
        self.path = first.folder.path.parent / ".launches" / name
        self._settings = first.job.settings
        self._created: list[Path] = []
        self._reserved: list[tuple[RunFolder, Ticket]] = []

    def __enter__(self) -> Self:
        with explaining_unwritable(self._settings):
            self._make(self.path)
            self._lock = Lock(self.path / ".lock", "This launch")
        return self

    def reserve(self, point: Point, seen: RunState) -> bool:
        """False if another command has taken the run since it was `seen`."""
        folder, settings = point.folder, point.job.settings
        with explaining_unwritable(settings):
            self._make(folder.path)
            try:
                lock = Lock(folder.lock, "The run")
            except LockedError:
                return False
            try:
                if Ticket.read(folder) != seen.ticket or folder.final_result():
                    return False
                ticket = point.ticket_for(self.path)
                folder.write_settings(settings, point.submission.run_id)
                submission = point.submission
                if (
                    submission.values or submission.key != submission.run_id
                ) and not folder.holds_work():
                    # So that another command can tell the queued run from one on other data.
                    write_text(
                        folder.inputs, Inputs(submission.key, values=submission.values).dumps()
                    )
                ticket.write(folder)
                self._reserved.append((folder, ticket))
            finally:
                lock.release()
        return True

    def __exit__(self, *_: object) -> None:
        """Takes back what was neither started nor handed to Slurm."""
        in_slurm, created = False, set(self._created)
        for folder, ticket in self._reserved:
            if (current := Ticket.read(folder)) != ticket:
                in_slurm |= bool(current and current.slurm_id)
            elif folder.path in created and {*folder.contents()} <= {folder.config, folder.inputs}:
                for file in (folder.ticket, folder.inputs, folder.config, folder.lock):
                    file.unlink(missing_ok=True)
            else:
                folder.ticket.unlink(missing_ok=True)
        self._lock.release()
        if not in_slurm and not any(self.path.glob("*_log.out")):
            shutil.rmtree(self.path, ignore_errors=True)
        for path in sorted(created | {self.path.parent}, reverse=True):
            with suppress(OSError):
                path.rmdir()

    def _make(self, path: Path) -> None:
        self._created += [folder for folder in (path, *path.parents) if not folder.exists()]
        path.mkdir(parents=True, exist_ok=True)
