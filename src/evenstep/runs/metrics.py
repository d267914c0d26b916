"""metrics.jsonl, the record of a run."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from evenstep.runs.files import Digest, replacing, strict_json

log = logging.getLogger(__name__)

Row = dict[str, float]


class MetricsFile:
    def __init__(self, path: Path, keep: Callable[[Row], bool]) -> None:
        """Open the record for appending, without the rows that the run is about to write again."""
        with replacing(path) as draft, draft.open("w", encoding="utf-8") as kept:
            kept.writelines(strict_json(row) + "\n" for row in read_rows(path) if keep(row))
        self._file = path.open("a", encoding="utf-8", buffering=1)
        self.digest = Digest.of(path)

    def append(self, row: Row) -> None:
        self._file.write(line := strict_json(row) + "\n")
        self.digest = self.digest.plus(line.encode())

    def sync(self) -> None:
        """A checkpoint must not reach the disk before the rows that lead up to it."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        """A final result must not reach the disk before its rows either."""
        with self._file:
            self.sync()


def read_rows(path: Path) -> Iterator[Row]:
    if not path.exists():
        return
    with path.open("rb") as lines:
        for number, line in enumerate(lines, start=1):
            if row := _parse(line):
                yield row
            elif line.endswith(b"\n"):  # An unfinished last line is what a kill leaves behind.
                log.warning("Line %d of %s is damaged, and is left out.", number, path)


def last_training_row(path: Path) -> Row | None:
    """Reads only the end of the file."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 8192))
            lines = file.read().splitlines()
    except OSError:
        return None
    rows = filter(None, map(_parse, reversed(lines)))
    return next((row for row in rows if "train/loss" in row), None)


def _parse(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None
