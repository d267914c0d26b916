"""Tells where runs stand, from their folders, their locks and Slurm, and cancels them."""

import logging
import os
import signal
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
from evenstep.runs.slurm import Ticket

log = logging.getLogger(__name__)


# Where runs stand right now, from their folders, their locks and Slurm.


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


# Takes runs out of their queue, and asks those that are running to save and pause.


_IDS_IN_ONE_CALL = 5000


def cancel(folders: Sequence[RunFolder]) -> tuple[int, list[str]]:
    """How many were cancelled, and why each of the others could not be."""
    active = [state for state in survey(folders) if state.status.is_active]
    in_slurm = {
        state.folder: str(state.ticket.slurm_id)
        for state in active
        if state.ticket and state.slurm_job and not state.slurm_job.has_ended
    }
    ids = list(in_slurm.values())
    for start in range(0, len(ids), _IDS_IN_ONE_CALL):
        slurm.call("scancel", *ids[start : start + _IDS_IN_ONE_CALL])
    local = [state.folder for state in active if state.folder not in in_slurm]
    # All the tickets first, or the queue would start the next job in each freed slot.
    for folder in local:
        folder.ticket.unlink(missing_ok=True)
    out_of_reach = [message for folder in local if (message := _pause(folder))]
    return len(active) - len(out_of_reach), out_of_reach


def _pause(folder: RunFolder) -> str | None:
    if not (holder := holder_of(folder.lock)):
        return None
    if not holder.is_here or holder.pid <= 0:
        return f"{folder.shown()} is running on {holder.host}. Cancel it there."
    try:
        os.kill(holder.pid, signal.SIGTERM)
    except PermissionError:
        return f"{folder.shown()} is another user's, as process {holder.pid}."
    except ProcessLookupError:
        pass
    return None
