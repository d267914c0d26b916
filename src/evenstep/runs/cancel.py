"""Takes runs out of their queue, and asks those that are running to save and pause."""

import os
import signal
from collections.abc import Sequence

from evenstep.runs import slurm
from evenstep.runs.folder import RunFolder
from evenstep.runs.lock import holder_of
from evenstep.runs.status import survey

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
