"""The rows of one split: from files, or from a Hugging Face data set."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from evenstep.cache import identity
from evenstep.data.hub import is_hub, open_hub
from evenstep.data.sources import find_files
from evenstep.data.text import records
from evenstep.data.text.records import Chunk, Row
from evenstep.errors import UsageError

_LARGE_BYTES = 20 * 2**20


class TextSource:
    def __init__(
        self, key: str, source: str, columns: Sequence[str] = (), streaming: bool = False
    ) -> None:
        self._columns = columns
        self.setting, self.name = f"{key}={source}", source if is_hub(source) else Path(source).name
        self.hub: Any = open_hub(key, source, streaming) if is_hub(source) else None
        found = ([], []) if is_hub(source) else find_files(key, source, records.FORMATS)
        self.files, self.notes = found
        self._identities = [identity(file) for file in self.files]
        self.identity = [self._identities, getattr(self.hub, "_fingerprint", None)]
        """Changes when the content does."""
        self.is_large = is_hub(source) or sum(f.stat().st_size for f in self.files) > _LARGE_BYTES
        if streaming and (
            file := next((f for f in self.files if not records.is_streamable(f)), None)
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

    def chunks(
        self, whole: bool, first: int = 0, offset: int = 0, line: int = 1
    ) -> Iterator[tuple[int, Chunk]]:
        """Each with the number of its file."""
        if self.hub is not None:
            yield from ((0, chunk) for chunk in records.in_chunks(self._hub_rows()))
        for number, file in enumerate(self.files[first:], start=first):
            self._check_unchanged(number)
            for chunk in records.read_chunks(file, whole, self._columns, offset, line):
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
