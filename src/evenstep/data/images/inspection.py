"""Each file is hashed and decoded once, and then known by its size and times."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from evenstep.cache import cache_folder
from evenstep.data.images.decoding import decode, open_image
from evenstep.errors import UsageError, listing
from evenstep.runs.files import sha256, write_text

log = logging.getLogger(__name__)

_THREADS = 8
_FILES_AT_ONCE = 1000
_COARSEST_CLOCK_SECONDS = 2


class Inspected(NamedTuple):
    stamp: str | None
    digest: str
    has_frames: bool


def inspect_files(folder: Path, files: Collection[Path]) -> dict[Path, Inspected]:
    name = hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]
    memo = cache_folder() / "images" / f"{name}.json"
    known = _recall(memo)
    found = {
        file: old
        for file in files
        if (old := known.get(str(file))) and old.stamp and old.stamp == _stamp(file)
    }
    new = [file for file in files if file not in found]
    if len(new) > _FILES_AT_ONCE:
        log.info("Checking %s new images in %s.", f"{len(new):,}", folder)
    broken: dict[Path, UsageError] = {}
    for file, outcome in _inspect_all(new):
        if isinstance(outcome, UsageError):
            broken[file] = outcome
        else:
            found[file] = outcome
    if new:
        _remember(memo, found)
    if broken:
        first, *others = broken
        more = listing((file.relative_to(folder) for file in others), 10)
        raise UsageError(f"{broken[first]} Also unreadable: {more}." if more else broken[first])
    return found


def _inspect_all(files: list[Path]) -> Iterator[tuple[Path, Inspected | UsageError]]:
    with ThreadPoolExecutor(_THREADS) as threads:
        for start in range(0, len(files), _FILES_AT_ONCE):
            some = files[start : start + _FILES_AT_ONCE]
            yield from zip(some, threads.map(_inspect, some), strict=True)


def _inspect(file: Path) -> Inspected | UsageError:
    stamp = _stamp(file)  # Before reading, so that a change meanwhile shows at the next start.
    try:
        with open_image(file) as image:
            decode(image, channels=3, least_side=1)
            # The further frames of a camera's JPEG are only previews.
            has_frames = image.format != "MPO" and getattr(image, "is_animated", False)
            return Inspected(stamp, sha256(file), has_frames)
    except UsageError as error:
        return error


def _stamp(file: Path) -> str | None:
    """None for a file so new that another change might leave its times as they are."""
    with suppress(OSError):
        stat = file.stat()
        if abs(time.time() - stat.st_mtime) > _COARSEST_CLOCK_SECONDS:
            return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    return None


def _recall(memo: Path) -> dict[str, Inspected]:
    try:
        return {file: Inspected(*fields) for file, *fields in json.loads(memo.read_bytes())}
    except (OSError, ValueError, TypeError):
        return {}


def _remember(memo: Path, found: dict[Path, Inspected]) -> None:
    """The memo is replaced whole, so jobs need no lock. Without it, a start is only slower."""
    with suppress(OSError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        write_text(memo, json.dumps([(str(file), *fields) for file, fields in found.items()]))
