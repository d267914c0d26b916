"""A run's `media/`: the images, texts and histograms that it has logged.

index.jsonl has a line for each, in order. An image is a PNG file beside it, which never changes.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, FiniteFloat, ValidationError, model_validator

from evenstep.runs.files import replacing, sync
from evenstep.runs.folder import RunFolder

_LONGEST_STEM = 60


class Entry(BaseModel, frozen=True):
    """One line of index.jsonl."""

    step: int
    number: int
    """How many entries came before it at this step."""
    name: str
    kind: Literal["image", "text", "histogram"]
    caption: str = ""
    file: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+\.png$")] = ""
    text: str = ""
    edges: tuple[FiniteFloat, ...] = ()
    counts: tuple[int, ...] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.kind == "histogram" and not 0 < len(self.counts) == len(self.edges) - 1:
            raise ValueError("a histogram has one edge more than it has counts")
        return self

    @property
    def position(self) -> tuple[int, int]:
        """Orders the entries. One that a resumed run logs again has the position that it had."""
        return self.step, self.number

    def png(self, folder: RunFolder) -> bytes | None:
        """Returns an image's file, or None if that is missing or damaged."""
        with suppress(OSError):
            content = (folder.media / self.file).read_bytes()
            return content if self.file == _file_name(self.name, self.step, content) else None
        return None


class MediaWriter:
    """Adds to a run's `media/`, which it makes only when there is something to put there."""

    def __init__(self, folder: RunFolder, keep: int) -> None:
        """Drops all but the first `keep` entries. The run is about to log the others again."""
        self._folder, self._index = folder.media, folder.media_index
        lines = _lines(self._index)
        kept, dropped = list(parse_entries(lines[:keep])), list(parse_entries(lines[keep:]))
        if self._index.exists():
            with replacing(self._index) as draft:
                draft.write_bytes(b"".join(lines[:keep]))
        for name in _images(dropped) - _images(kept):
            (folder.media / name).unlink(missing_ok=True)
        self.length = len(lines[:keep])
        """The lines of the index."""
        self._counts = Counter(entry.step for entry in kept)

    def add(self, step: int, name: str, png: bytes = b"", **content: Any) -> None:
        """Writes an entry, and before it the image that it names."""
        if png:
            content["file"] = _file_name(name, step, png)
        entry = Entry(step=step, number=self._counts[step], name=name, **content)
        self._folder.mkdir(exist_ok=True)
        if png:
            with replacing(self._folder / entry.file) as draft:
                draft.write_bytes(png)
        with self._index.open("a", encoding="utf-8") as index:
            index.write(entry.model_dump_json(exclude_defaults=True) + "\n")
        self._counts[step] += 1
        self.length += 1

    def sync(self) -> None:
        """Flushes the entries to the disk, which they must reach before their checkpoint."""
        if self._index.exists():
            sync(self._index)
            sync(self._folder)


def remove_media(folder: RunFolder) -> None:
    """Removes what the run has logged, and nothing that its user keeps there."""
    for file in media_files(folder):
        file.unlink()
    with suppress(OSError):
        folder.media.rmdir()


def media_files(folder: RunFolder) -> list[Path]:
    """Returns the images that exist, and then the index."""
    images = (folder.media / name for name in sorted(_images(read_entries(folder))))
    return [file for file in (*images, folder.media_index) if file.is_file()]


def read_entries(folder: RunFolder, offset: int = 0) -> list[Entry]:
    """Returns the entries from byte `offset` of the index on, without any damaged ones."""
    return list(parse_entries(_lines(folder.media_index, offset)))


def parse_entries(lines: Iterable[bytes]) -> Iterator[Entry]:
    for line in lines:
        try:
            entry = Entry.model_validate_json(line)
        except ValidationError:
            continue
        yield entry


def _images(entries: Iterable[Entry]) -> set[str]:
    return {entry.file for entry in entries if entry.file}


def _lines(index: Path, offset: int = 0) -> list[bytes]:
    """Returns the whole lines. An unfinished last one is what a kill leaves behind."""
    if not index.is_file():
        return []
    with index.open("rb") as lines:
        lines.seek(offset)
        return [line for line in lines if line.endswith(b"\n")]


def _file_name(name: str, step: int, png: bytes) -> str:
    """Returns a name that any file system and store takes, and that sorts by name and step."""
    stem = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:_LONGEST_STEM] or "image"
    return f"{stem}-{step:08}-{hashlib.sha256(png).hexdigest()[:12]}.png"
