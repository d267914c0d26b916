"""metrics.jsonl, the record of a run, and ranking configurations by a metric."""

import json
import logging
import math
import os
import statistics
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from evenstep.runs.files import Digest, replacing, strict_json

log = logging.getLogger(__name__)


Row = dict[str, float]


class MetricsFile:
    """A run's metrics.jsonl, open for appending, with the digest of what it holds."""

    def __init__(self, path: Path, keep: Callable[[Row], bool]) -> None:
        """Opens the record, without the rows that the run is about to write again."""
        with replacing(path) as draft, draft.open("w", encoding="utf-8") as kept:
            kept.writelines(strict_json(row) + "\n" for row in read_rows(path) if keep(row))
        self._file = path.open("a", encoding="utf-8", buffering=1)
        self.digest = Digest.of(path)

    def append(self, row: Row) -> None:
        self._file.write(line := strict_json(row) + "\n")
        self.digest = self.digest.plus(line.encode())

    def sync(self) -> None:
        """Flushes the rows to the disk, which they must reach before their checkpoint."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        """Flushes the rows, which must reach the disk before a final result, and closes."""
        with self._file:
            self.sync()


def read_rows(path: Path) -> Iterator[Row]:
    """Yields the rows of a metrics.jsonl, without any damaged lines."""
    if not path.exists():
        return
    with path.open("rb") as lines:
        for number, line in enumerate(lines, start=1):
            if row := _parse(line):
                yield row
            elif line.endswith(b"\n"):  # An unfinished last line is what a kill leaves behind.
                log.warning("Line %d of %s is damaged, and is left out.", number, path)


def last_training_row(path: Path) -> Row | None:
    """Returns the last row with a training loss. It reads only the end of the file."""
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


# Which configuration is best, over its seeds.


Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class SeedScores(Generic[Key]):
    """One configuration's scores, one for each seed that has a finite score."""

    configuration: Key
    values: list[float]
    lacking: int
    """Seeds that diverged, failed or have not got there."""

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)

    @property
    def sd(self) -> float | None:
        return statistics.stdev(self.values) if len(self.values) > 1 else None


def rank(
    scores: Iterable[tuple[Key, float | None]], higher_is_better: bool
) -> list[SeedScores[Key]]:
    """Returns the configurations, best first. One that lacks seeds comes behind the complete.

    Otherwise its lucky seed could win.
    """
    by_configuration: dict[Key, list[float | None]] = {}
    for configuration, score in scores:
        by_configuration.setdefault(configuration, []).append(score)
    ranking = []
    for configuration, seeds in by_configuration.items():
        if values := [score for score in seeds if score is not None and math.isfinite(score)]:
            ranking.append(SeedScores(configuration, values, len(seeds) - len(values)))
    sign = -1 if higher_is_better else 1
    return sorted(ranking, key=lambda entry: (entry.lacking, sign * entry.mean))
