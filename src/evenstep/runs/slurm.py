"""ticket.json, which says that a run is queued, and the questions to Slurm about it."""

import json
import os
import re
import subprocess
from collections.abc import Iterable
from typing import NamedTuple, Self

from pydantic import BaseModel, ConfigDict

from evenstep.errors import UsageError
from evenstep.runs.files import write_text
from evenstep.runs.folder import RunFolder
from evenstep.runs.result import check_format

FORMAT = 1


class Ticket(BaseModel):
    """The content of ticket.json: that a run has been queued, and who knows if it still is."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    format: int = FORMAT
    launch: str
    """The launch's folder, relative to the run's. Its lock is held while the command lives."""
    arguments: tuple[str, ...]
    slurm_id: str | None = None
    slurm_name: str | None = None
    """Slurm reuses ids, and another cluster may share the file system."""
    slurm_user: str | None = None

    @classmethod
    def read(cls, folder: RunFolder) -> Self | None:
        try:
            tree = dict(json.loads(folder.ticket.read_bytes()))
            check_format(folder.ticket, tree.get("format", FORMAT), FORMAT)
            return cls.model_validate(tree)
        except (OSError, ValueError, TypeError):
            return None

    def write(self, folder: RunFolder) -> None:
        write_text(folder.ticket, self.model_dump_json() + "\n")


# Questions to Slurm.


_TIMEOUT_SECONDS = 60
_FAILED = {"FAILED", "OUT_OF_MEMORY", "BOOT_FAIL"}
_ENDED = {*_FAILED, "COMPLETED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "DEADLINE"}


class SlurmError(UsageError):
    """A Slurm program is missing, has failed or has not answered."""


class SlurmJob(NamedTuple):
    """A job's state and the reason for it, as `squeue` gives them."""

    state: str
    reason: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED

    @property
    def has_failed(self) -> bool:
        return self.state in _FAILED


def call(*command: str) -> str:
    """Runs a Slurm program, and returns its output."""
    # A default such as SQUEUE_PARTITION would hide jobs, which would then be submitted again.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        answer = subprocess.run(
            command, capture_output=True, errors="replace", timeout=_TIMEOUT_SECONDS, env=env
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"{command[0]} cannot be run here: {error}.") from None
    if answer.returncode:
        raise SlurmError(f"{command[0]} failed: {answer.stderr.strip()}")
    return answer.stdout


def look_up(tickets: Iterable[Ticket]) -> dict[Ticket, SlurmJob]:
    """Returns the tickets' jobs, from one `squeue`. Slurm forgets a job soon after its end."""
    wanted = {(ticket.slurm_id, ticket.slurm_name): ticket for ticket in tickets if ticket.slurm_id}
    if not wanted:
        return {}
    users = ",".join(sorted({str(ticket.slurm_user) for ticket in wanted.values()}))
    options = ("--noheader", "--all", "--array", "--states=all", "--format=%i|%T|%j|%r")
    found = {}
    for line in call("squeue", f"--user={users}", *options).splitlines():
        identifier, state, name, reason = [*line.strip().split("|", 3), "", "", ""][:4]
        if ticket := wanted.get((identifier, name)):
            found[ticket] = SlurmJob(state, reason)
    return found


def show(*subject: str) -> dict[str, str]:
    """Returns the fields of `scontrol show`."""
    return dict(re.findall(r"(\w+) *= ?(\S*)", call("scontrol", "show", *subject)))
