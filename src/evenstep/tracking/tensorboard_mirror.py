"""metrics.jsonl for TensorBoard. Each start writes it anew, so no step is stale or there twice."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from evenstep.config.settings import Settings
from evenstep.runs.folder import RunFolder, shared_name
from evenstep.runs.metrics import Row, last_training_row, read_rows
from evenstep.tracking import event_file

log = logging.getLogger(__name__)

_FILES = "events.out.tfevents.*.evenstep"


def _own_folder(shared: Path, tag: str, owns_untagged: bool) -> Path:
    """Returns `shared`, or a folder beside it if a run in another folder with this id has that."""
    beside = shared.with_name(f"{shared.name}-{tag}")
    tags = {file.name.split(".")[4] for file in shared.glob(_FILES)}
    is_free = tag in tags or tags <= ({"evenstep"} if owns_untagged else set())
    return shared if is_free and not beside.exists() else beside


class TensorBoardLogger:
    def __init__(self, settings: Settings, folder: RunFolder, run_id: str) -> None:
        """Starts with the rows that the record holds."""
        self._file: BinaryIO | None = None
        if not (place := settings.log.tensorboard):
            return
        result = folder.read_result()
        tag = result.wandb_id.rpartition("-")[2] if result else run_id
        self._folder = folder.path / "tensorboard"
        if place is not True:
            # A file without a tag is from an earlier version, and so from an earlier start.
            is_first_start = bool(result and len(result.legs) == 1 and not result.status.is_final)
            shared = Path(place, shared_name(settings, folder, run_id))
            self._folder = _own_folder(shared, tag, owns_untagged=not is_first_start)
        # The record has no dates. TensorBoard's relative time is the time of training.
        self._seconds = 0.0
        self._epoch = time.time() - (last_training_row(folder.metrics) or {}).get("seconds", 0)
        with self._giving_up_on_errors():
            self._folder.mkdir(parents=True, exist_ok=True)
            for earlier in self._folder.glob(_FILES):
                earlier.write_bytes(b"")  # A TensorBoard that is watching sticks at a removed file.
            self._file = (self._folder / _FILES.replace("*", f"{time.time_ns()}.{tag}")).open("wb")
            self._file.write(event_file.opening(self._epoch))
            self._file.writelines(map(self._encoded, read_rows(folder.metrics)))
            self._file.flush()

    def append(self, row: Row) -> None:
        if self._file:
            with self._giving_up_on_errors():
                self._file.write(self._encoded(row))
                self._file.flush()

    def close(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()
        self._file = None

    def abandon(self) -> None:
        if self._file:
            self.close()
            with suppress(OSError):
                for file in self._folder.glob(_FILES):
                    file.unlink()
                self._folder.rmdir()

    def _encoded(self, row: Row) -> bytes:
        self._seconds = row.get("seconds", self._seconds)
        values = {k: math.nan if v is None else v for k, v in row.items() if k != "step"}
        return event_file.scalars(self._epoch + self._seconds, int(row["step"]), values)

    @contextmanager
    def _giving_up_on_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.close()
            log.warning(
                "log.tensorboard: %s cannot be written (%s). The run goes on without it.",
                self._folder,
                error.strerror,
            )
