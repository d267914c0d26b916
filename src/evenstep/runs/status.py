"""Where runs stand right now, from their folders, their locks and Slurm."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from evenstep.config.credentials import shareable_overrides
from evenstep.errors import UsageError
from evenstep.runs import slurm, uploads
from evenstep.runs.folder import RunFolder, shown
from evenstep.runs.lock import Holder, holder_of
from evenstep.runs.metrics import last_training_row
from evenstep.runs.result import Result, Status
from evenstep.runs.ticket import Ticket

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunState:
    folder: RunFolder
    status: Status
    detail: str | None
    result: Result | None
    ticket: Ticket | None = None
    holder: Holder | None = None
    slurm_job: slurm.SlurmJob | None = None

    @property
    def arguments(self) -> Sequence[str]:
        return shareable_overrides(
            self.ticket.arguments if self.ticket else self.result.arguments if self.result else ()
        )

    @property
    def unsent(self) -> str | None:
        """Says which uploads of a run that has stopped are incomplete, and why."""
        return None if self.status.is_active else uploads.unsent(self.folder)

    @property
    def step(self) -> int:
        """Of a running run, as last logged. Of any other, as last saved."""
        row = last_training_row(self.folder.metrics) if self.status is Status.RUNNING else None
        return max(int(row["step"]) if row else 0, self.result.step if self.result else 0)


def find_runs(path: Path) -> list[RunFolder]:
    if not path.is_dir():
        raise UsageError(f"{path} is not a folder. Name a run, or a folder that holds runs.")
    return list(_walk(path.absolute()))


def survey(folders: Sequence[RunFolder], needs_slurm: bool = True) -> list[RunState]:
    """Unless it `needs_slurm`, a Slurm that does not answer costs only a warning."""
    # In the order in which a job leaves them, so that one which ends meanwhile is not missed.
    tickets = [Ticket.read(folder) for folder in folders]
    try:
        jobs = slurm.look_up(filter(None, tickets))
    except slurm.SlurmError as error:
        if needs_slurm:
            raise slurm.SlurmError(f"{error}\nWithout it, queued jobs cannot be told.") from None
        log.warning("%s Jobs in Slurm's queue may show as interrupted.", error)
        jobs = {}
    pairs = zip(folders, tickets, strict=True)
    return [
        _state(folder, ticket, jobs.get(ticket) if ticket else None) for folder, ticket in pairs
    ]


def state_on_disk(folder: RunFolder) -> RunState:
    """Without asking Slurm. A job that it was given and has not begun counts as queued."""
    state = _state(folder, ticket := Ticket.read(folder), None)
    is_waiting = ticket and ticket.slurm_id and not folder.result.exists()
    return replace(state, status=Status.QUEUED) if is_waiting else state


def _state(folder: RunFolder, ticket: Ticket | None, job: slurm.SlurmJob | None) -> RunState:
    holder = holder_of(folder.lock)
    try:
        result = folder.read_result()
    except UsageError as error:
        return RunState(folder, Status.INTERRUPTED, str(error), None, ticket)
    status, detail = _judge(folder, result, ticket, holder, job)
    return RunState(folder, status, detail, result, ticket, holder, job)


def _judge(
    folder: RunFolder,
    result: Result | None,
    ticket: Ticket | None,
    holder: Holder | None,
    job: slurm.SlurmJob | None,
) -> tuple[Status, str | None]:
    # A run is not over while it makes its last upload.
    if result and folder.is_complete(result) and not (holder and uploads.unsent(folder)):
        return result.status, result.reason
    in_slurm = f"Slurm job {ticket.slurm_id}" if ticket and ticket.slurm_id else None
    if job and not job.has_ended:
        if job.state == "RUNNING" or holder:
            return Status.RUNNING, in_slurm
        return Status.QUEUED, f"{in_slurm}: {job.state if job.reason == 'None' else job.reason}"
    if holder and (not job or (result and folder.is_complete(result))):
        return Status.RUNNING, f"process {holder.pid} on {holder.host}"
    if ticket and not in_slurm and holder_of(folder.path / ticket.launch / ".lock"):
        return Status.QUEUED, None
    if result and result.status.is_final:
        return Status.FAILED, folder.visible_damage(result)
    if result and result.status is Status.FAILED:
        return Status.FAILED, result.reason
    if job and ticket and job.has_failed:
        name = f"{ticket.slurm_id}_0_log.out"
        output = shown(Path(os.path.normpath(folder.path / ticket.launch), name))
        return Status.FAILED, f"{in_slurm} ended as {job.state}. Its own output is in {output}"
    if result and result.status is Status.PAUSED:
        return Status.PAUSED, result.reason
    if job:
        return Status.INTERRUPTED, f"{in_slurm} ended as {job.state}"
    is_damaged = not result and folder.result.exists()
    return Status.INTERRUPTED, "result.json is damaged" if is_damaged else None


def _walk(path: Path) -> Iterator[RunFolder]:
    seen = set()
    for folder, subfolders, files in os.walk(path, followlinks=True):
        real, run = os.path.realpath(folder), RunFolder(Path(folder))
        if real in seen:  # By way of a link.
            subfolders.clear()
            continue
        seen.add(real)
        skipped = set()
        if {"result.json", "config.yaml"} & set(files) and run.is_evensteps():
            yield run
            skipped = {"checkpoints", "wandb"}
        subfolders[:] = sorted(
            name for name in subfolders if name[0] != "." and name not in skipped
        )
