"""The TensorBoard logger, and the event files that it writes."""

import logging
import math
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from evenstep.config.settings import Settings
from evenstep.runs.folder import RunFolder, shared_name
from evenstep.runs.metrics import Row, last_training_row, read_rows

log = logging.getLogger(__name__)


_FILES = "events.out.tfevents.*.evenstep"


class TensorBoardLogger:
    """Writes the rows of metrics.jsonl as scalars to an event file.

    Each attempt writes the file anew, so that no step is stale or there twice.
    """

    def __init__(self, settings: Settings, folder: RunFolder, run_id: str) -> None:
        """Starts with the rows that the record holds."""
        self._file: BinaryIO | None = None
        if not (place := settings.log.tensorboard):
            return
        result = folder.read_result()
        tag = result.wandb_id.rpartition("-")[2] if result else run_id
        self._folder = folder.path / "tensorboard"
        if place is not True:
            # A file without a tag is from an earlier version, and so from an earlier attempt.
            is_first = bool(result and len(result.legs) == 1 and not result.status.is_final)
            shared = Path(place, shared_name(settings, folder, run_id))
            self._folder = _own_folder(shared, tag, owns_untagged=not is_first)
        # The record has no dates. TensorBoard's relative time is the time of training.
        self._seconds = 0.0
        self._epoch = time.time() - (last_training_row(folder.metrics) or {}).get("seconds", 0)
        with self._giving_up_on_errors():
            self._folder.mkdir(parents=True, exist_ok=True)
            for earlier in self._folder.glob(_FILES):
                earlier.write_bytes(b"")  # A TensorBoard that is watching sticks at a removed file.
            self._file = (self._folder / _FILES.replace("*", f"{time.time_ns()}.{tag}")).open("wb")
            self._file.write(_opening(self._epoch))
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
        """Closes the file and removes it, for a run that is discarded."""
        if self._file:
            self.close()
            with suppress(OSError):
                for file in self._folder.glob(_FILES):
                    file.unlink()
                self._folder.rmdir()

    def _encoded(self, row: Row) -> bytes:
        self._seconds = row.get("seconds", self._seconds)
        values = {k: math.nan if v is None else v for k, v in row.items() if k != "step"}
        return _scalars(self._epoch + self._seconds, int(row["step"]), values)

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


def _own_folder(shared: Path, tag: str, owns_untagged: bool) -> Path:
    """Returns `shared`, or a folder beside it if a run in another folder with this id has that."""
    beside = shared.with_name(f"{shared.name}-{tag}")
    tags = {file.name.split(".")[4] for file in shared.glob(_FILES)}
    is_free = tag in tags or tags <= ({"evenstep"} if owns_untagged else set())
    return shared if is_free and not beside.exists() else beside


# Event files: `Event` protocol buffers in TFRecord frames. Scalars need little of the format, and
# the libraries that write it are slow to import.


def _opening(wall_time: float) -> bytes:
    """Returns a file's first events: its version, and a session start.

    The second makes a reader drop what it holds of earlier files.
    """
    version = _event(wall_time, 0, _nested(3, b"brain.Event:2"))
    return version + _event(wall_time, 0, _nested(7, b"\x08\x01"))


def _scalars(wall_time: float, step: int, values: Mapping[str, float]) -> bytes:
    summary = b"".join(
        _nested(1, _nested(1, tag.encode()) + b"\x15" + _float32(value))
        for tag, value in values.items()
    )
    return _event(wall_time, step, _nested(5, summary))


def _event(wall_time: float, step: int, content: bytes) -> bytes:
    event = b"\x09" + struct.pack("<d", wall_time) + b"\x10" + _varint(step) + content
    length = struct.pack("<Q", len(event))
    return length + _masked_crc(length) + event + _masked_crc(event)


def _nested(field: int, content: bytes) -> bytes:
    return bytes([field << 3 | 2]) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _float32(value: float) -> bytes:
    try:
        return struct.pack("<f", value)
    except OverflowError:
        return struct.pack("<f", value * float("inf"))


def _crc32c_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc


_CRC32C = [_crc32c_of_byte(byte) for byte in range(256)]


def _masked_crc(content: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in content:
        crc = _CRC32C[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
