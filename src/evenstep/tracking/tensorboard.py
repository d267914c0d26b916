"""The TensorBoard logger, and the event files that it writes."""

import heapq
import logging
import math
import struct
import textwrap
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from evenstep.config.settings import Settings
from evenstep.runs.folder import RunFolder, shared_name
from evenstep.runs.media import Entry, read_entries
from evenstep.runs.metrics import Row, last_training_row, read_rows

log = logging.getLogger(__name__)


_FILES = "events.out.tfevents.*.evenstep"


class TensorBoardLogger:
    """Writes the rows of metrics.jsonl as scalars to an event file, and with them the media.

    Each attempt writes the file anew, so that no step is stale or there twice.
    """

    def __init__(self, settings: Settings, folder: RunFolder, run_id: str) -> None:
        """Starts with what the run's folder holds."""
        self._run_folder, self._index_bytes = folder, 0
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
            sources: list[Iterable[Row | Entry]] = [read_rows(folder.metrics), self._new_media()]
            logged = heapq.merge(*sources, key=_step_of)
            self._file.writelines(map(self._encoded, logged))
            self._file.flush()

    def append(self, logged: Row | Entry) -> None:
        if self._file:
            with self._giving_up_on_errors():
                self._file.write(self._encoded(logged))
                self._file.flush()

    def append_media(self) -> None:
        """Appends what `media/` has gained."""
        for entry in self._new_media() if self._file else ():
            self.append(entry)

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

    def _new_media(self) -> list[Entry]:
        entries = read_entries(self._run_folder, self._index_bytes)
        if entries:
            self._index_bytes = self._run_folder.media_index.stat().st_size
        return entries

    def _encoded(self, logged: Row | Entry) -> bytes:
        if isinstance(logged, Entry):
            summary = _media(logged, self._run_folder)
        else:
            self._seconds = logged.get("seconds", self._seconds)
            summary = b"".join(_scalar(k, v) for k, v in logged.items() if k != "step")
        return _event(self._epoch + self._seconds, _step_of(logged), _nested(5, summary))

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


def _step_of(logged: Row | Entry) -> int:
    return logged.step if isinstance(logged, Entry) else int(logged["step"])


def _own_folder(shared: Path, tag: str, owns_untagged: bool) -> Path:
    """Returns `shared`, or a folder beside it if a run in another folder with this id has that."""
    beside = shared.with_name(f"{shared.name}-{tag}")
    tags = {file.name.split(".")[4] for file in shared.glob(_FILES)}
    is_free = tag in tags or tags <= ({"evenstep"} if owns_untagged else set())
    return shared if is_free and not beside.exists() else beside


# Event files: `Event` protocol buffers in TFRecord frames. A run needs little of the format, and
# the libraries that write it are slow to import.


def _opening(wall_time: float) -> bytes:
    """Returns a file's first events: its version, and a session start.

    The second makes a reader drop what it holds of earlier files.
    """
    version = _event(wall_time, 0, _nested(3, b"brain.Event:2"))
    return version + _event(wall_time, 0, _nested(7, b"\x08\x01"))


def _scalar(tag: str, value: float | None) -> bytes:
    return _value(tag, b"\x15" + _float32(math.nan if value is None else value))


def _media(entry: Entry, folder: RunFolder) -> bytes:
    """Returns an entry's values. TensorBoard has no captions, so one is a text of its own."""
    caption = _text(f"{entry.name}/caption", entry.caption) if entry.caption else b""
    if entry.kind == "text":
        return _text(entry.name, entry.text)
    if entry.kind == "histogram":
        return _histogram(entry) + caption
    if not (png := entry.png(folder)):
        return b""
    width, height = struct.unpack_from(">II", png, 16)
    image = b"\x08" + _varint(height) + b"\x10" + _varint(width) + _nested(4, png)
    return _value(entry.name, _nested(4, image)) + caption


def _text(tag: str, text: str) -> bytes:
    """Returns a tensor of one string for the text plugin, which shows Markdown's code as it is."""
    code = textwrap.indent(text, "    ", lambda line: True)
    tensor = b"\x08\x07" + _nested(2, b"") + _nested(8, code.encode())
    return _value(tag, _nested(8, tensor) + _nested(9, _nested(1, _nested(1, b"text"))))


def _histogram(entry: Entry) -> bytes:
    """Returns the lowest and highest edge, the count, and each bin's upper edge and count."""
    edges, counts = entry.edges, entry.counts
    totals = struct.pack("<BdBdBd", 0x09, edges[0], 0x11, edges[-1], 0x19, sum(counts))
    doubles = struct.Struct(f"<{len(counts)}d")
    bins = _nested(6, doubles.pack(*edges[1:])) + _nested(7, doubles.pack(*counts))
    return _value(entry.name, _nested(5, totals + bins))


def _value(tag: str, content: bytes) -> bytes:
    return _nested(1, _nested(1, tag.encode()) + content)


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
