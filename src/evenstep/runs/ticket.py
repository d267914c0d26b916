"""ticket.json: says that a run has been queued, and who knows whether it still is."""

import json
from typing import Self

from pydantic import BaseModel, ConfigDict

from evenstep.runs.files import write_text
from evenstep.runs.folder import RunFolder
from evenstep.runs.result import check_format

FORMAT = 1


class Ticket(BaseModel):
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
