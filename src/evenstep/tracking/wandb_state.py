"""How much of a run's record W&B holds, and what the run's `wandb/` notes about that.

Rows reach W&B in order, and whoever goes online first sends those that are missing. So W&B holds
the beginning of metrics.jsonl, and its last row tells how much.
"""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from evenstep.runs.files import Digest, read_json, write_text
from evenstep.runs.metrics import Row

_ADDRESS = "wandb/evenstep-run.json"
_CONFIRMED = "wandb/evenstep-confirmed.json"
_ROWS = "evenstep-rows.json"
# What the client asks when it resumes. Its public API gives only a sample of the history.
_QUERY = """query RunResumeStatus($project: String, $entity: String, $name: String!) {
  model(name: $project, entityName: $entity) {
    bucket(name: $name, missingOk: true) { historyLineCount historyTail summaryMetrics }
  }
}"""


class History(NamedTuple):
    """What the server says of a run."""

    length: int = 0
    last_row: Row | None = None
    status: str | None = None

    @staticmethod
    def fetch(api: Any, address: dict[str, Any], timeout: float) -> "History | None":
        """Asks the server, without changing the run. Returns None if it has no such run."""
        names = {"project": address["project"], "entity": address["entity"], "name": address["id"]}
        answer = api._service_api.execute_graphql(_QUERY, names, timeout)
        if not (run := (answer["model"] or {}).get("bucket")):
            return None
        tail = json.loads(run["historyTail"] or "[]")
        status = json.loads(run["summaryMetrics"] or "{}").get("status")
        return History(run["historyLineCount"] or 0, json.loads(tail[-1]) if tail else None, status)

    def rows_held(self, rows: Iterable[Row], first_steps: Sequence[int]) -> int:
        """Returns how many of the record's leading rows W&B has. `first_steps` are the legs'."""
        if not (last := self.last_row):
            return 0
        # A row that the record lacks is from a killed leg, whose last steps were taken again.
        resumed_at = max((s for s in first_steps if s <= last.get("step", -1)), default=-1)
        held = 0
        for count, row in enumerate(rows, start=1):
            is_last = as_logged(row).items() <= last.items()
            if is_last or row["step"] <= resumed_at:
                held = count
            if is_last:
                break
        return held if held <= self.length else 0  # There is a gap, at an unknown place.


class OfflineLeg(NamedTuple):
    """A file of the client's that `wandb sync` can upload."""

    file: Path

    @property
    def rows(self) -> dict[str, int]:
        """The `start` of its rows in the record, and their `end` if the client closed the file."""
        return read_json(self.file.with_name(_ROWS))

    @property
    def is_synced(self) -> bool:
        return self._mark.exists()

    def note_rows(self, **bounds: int) -> None:
        write_text(self.file.with_name(_ROWS), json.dumps(bounds))

    def retire(self) -> None:
        """Keeps `wandb sync` from uploading rows that are sent from the record."""
        self._mark.touch()

    @property
    def _mark(self) -> Path:
        return self.file.with_name(f"{self.file.name}.synced")


def as_logged(row: Row) -> dict[str, float]:
    return {key: value for key, value in row.items() if value is not None}


def exit_code(status: str) -> int:
    return int(status not in ("finished", "paused"))


def unsynced_legs(folder: Path, wandb_id: str) -> list[OfflineLeg]:
    """Returns the run's own, in order. `wandb/` may also hold runs of the user's other programs."""
    legs = map(OfflineLeg, sorted(folder.glob(f"wandb/offline-run-*/run-{wandb_id}.wandb")))
    return [leg for leg in legs if not leg.is_synced]


def read_address(folder: Path) -> dict[str, Any]:
    """Returns the arguments of `wandb.init` that name the run, as its last leg gave them."""
    return read_json(folder / _ADDRESS)


def note_address(folder: Path, address: dict[str, Any]) -> None:
    with suppress(OSError):  # A logger must never end a run.
        (folder / _ADDRESS).parent.mkdir(exist_ok=True)
        write_text(folder / _ADDRESS, json.dumps(address))


def is_confirmed(folder: Path, record: Digest) -> bool:
    """Whether the server has been seen to hold all of this record."""
    return read_json(folder / _CONFIRMED) == asdict(record)


def confirm(folder: Path, record: Digest) -> None:
    with suppress(OSError):  # The server is then asked again.
        write_text(folder / _CONFIRMED, json.dumps(asdict(record)))
