"""The rows of one split: from files, or from a Hugging Face data set."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from evenstep.cache import cached, identity
from evenstep.config.files import ReadOptions, setting_of
from evenstep.config.text import Text
from evenstep.data.hub import is_hub, open_hub
from evenstep.data.sources import check_options_are_used, find_files, format_of
from evenstep.data.text import records
from evenstep.data.text.records import Chunk, Row
from evenstep.errors import UsageError

_LARGE_BYTES = 20 * 2**20


class TextSource:
    def __init__(
        self,
        key: str,
        source: str,
        columns: Sequence[str] = (),
        streaming: bool = False,
        options: ReadOptions | None = None,
    ) -> None:
        self._columns, self.options = columns, options or ReadOptions()
        self.setting, self.name = f"{key}={source}", source if is_hub(source) else Path(source).name
        self.hub: Any = open_hub(key, source, streaming) if is_hub(source) else None
        found = ([], []) if is_hub(source) else find_files(key, source, records.FORMATS)
        self.files, self.notes = found
        self._identities = [identity(file) for file in self.files]
        reading = [self.options.encoding, self.options.header]
        self.identity = [self._identities, getattr(self.hub, "_fingerprint", None), reading]
        """Changes when the content does, or the way that it is read."""
        self.is_large = is_hub(source) or sum(f.stat().st_size for f in self.files) > _LARGE_BYTES
        if streaming and (
            file := next(
                (f for f in self.files if not records.is_streamable(f, self.options)), None
            )
        ):
            raise UsageError(
                f"data.stream=true: {file} has to be read whole. Use plain text, JSON Lines or "
                "Parquet, or leave data.stream out."
            )

    def first_row(self) -> Row:
        for _, chunk in self.chunks(whole=True):
            if chunk.rows:
                return chunk.rows[0]
        raise UsageError(f"{self.setting} has nothing to learn: it is empty.")

    def seeks_cheaply(self) -> bool:
        return all(records.seeks_cheaply(file, self.options) for file in self.files)

    def objections(self) -> list[str]:
        """Returns a message for each table whose header looks like data."""
        tables = [file for file in self.files if format_of(file) in records.TABLES]
        if not tables or self.options.header is not None:
            return []

        def find(_folder: Path) -> list[str]:
            rows = (row for _, chunk in self.chunks(whole=True) for row in chunk.rows[:1])
            return list(dict.fromkeys(message for row in rows for message in row.objections))

        return list(cached("headers", [self.identity, self._columns], find)[1])

    def chunks(
        self, whole: bool, first: int = 0, offset: int = 0, line: int = 1
    ) -> Iterator[tuple[int, Chunk]]:
        """Each with the number of its file."""
        if self.hub is not None:
            yield from ((0, chunk) for chunk in records.in_chunks(self._hub_rows()))
        for number, file in enumerate(self.files[first:], start=first):
            self._check_unchanged(number)
            for chunk in records.read_chunks(
                file, self.options, whole, self._columns, offset, line
            ):
                self._check_unchanged(number)
                yield number, chunk
            self._check_unchanged(number)
            offset, line = 0, 1

    def _check_unchanged(self, number: int) -> None:
        file = self.files[number]
        # By size and modification time alone, as a backup or a chmod changes ctime.
        if not file.exists() or identity(file)[1:3] != self._identities[number][1:3]:
            raise UsageError(
                f"The data has changed: {file} was altered during the run. Put it back."
            )

    def _hub_rows(self) -> Iterator[Row]:
        features = self.hub.features or {}
        classes = {key: kind.names for key, kind in features.items() if hasattr(kind, "names")}
        for number, values in enumerate(self.hub, start=1):
            named = {
                key: names[values[key]] if values[key] not in (None, -1) else None
                for key, names in classes.items()
            }
            yield Row(values | named, f"{self.name}, row {number:,}")


def open_sources(settings: Text) -> dict[str, TextSource]:
    """Returns the source of each split that the settings name."""
    check_options_are_used(settings, records.FORMATS, with_header=records.TABLES)
    columns = [settings.column or settings.prompt or "text"]
    return {
        split: TextSource(
            setting_of(split), at, columns, settings.stream, settings.read_options(split)
        )
        for split, at in settings.sources.items()
    }


def is_file_name(source: str) -> bool:
    """Whether the INPUT of `evenstep predict` names files, and is not itself a text."""
    is_name = "\n" not in source and len(source) < 255 and source.lower().endswith(records.FORMATS)
    return is_name or os.path.exists(source)  # noqa: PTH110 (Path's raises on a long text)
