"""Reads text files in chunks of rows, from their start or from any chunk's."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from evenstep.data.sources import can_jump, decode, format_of, open_bytes, open_lines
from evenstep.errors import UsageError, needs

JSON = (".jsonl", ".ndjson", ".json")
TABLES = (".csv", ".tsv", ".xlsx")
FORMATS = (".txt", ".text", ".md", *JSON, ".parquet", *TABLES)

_CHUNK_BYTES = 2**16
_CHUNK_ROWS = 256
_LONGEST_LINE = 2**28


class Row(NamedTuple):
    values: dict[str, Any] | str
    """A plain file gives text."""
    where: str


@dataclass(frozen=True)
class Chunk:
    offset: int
    line: int
    """With `offset`, where to start reading to get this chunk again."""
    rows: list[Row]
    opens: bool = True
    closes: bool = True
    """False where a plain file's text began in the last chunk, or goes on in the next."""
    notes: Sequence[str] = ()


def is_plain(file: Path) -> bool:
    return format_of(file) not in (*JSON, ".parquet", *TABLES)


def is_streamable(file: Path) -> bool:
    return format_of(file) not in TABLES and not (format_of(file) in JSON and _is_array(file))


def seeks_cheaply(file: Path) -> bool:
    return format_of(file) != ".parquet" and can_jump(file)


def read_chunks(
    file: Path, whole: bool, columns: Sequence[str], offset: int, line: int
) -> Iterator[Chunk]:
    """A plain file is one text if `whole`, and otherwise one for each line.

    The names of likely `columns` help to find a table's header below a title.
    """
    kind = format_of(file)
    if kind == ".parquet":
        return _parquet(file, offset)
    if kind in TABLES:
        return _table(file, columns)
    if kind in JSON and _is_array(file):
        return _array(file)
    if kind not in JSON and whole:
        return _running_text(file, offset, line)
    return _lines(file, offset, line, is_json=kind in JSON)


def in_chunks(rows: Iterable[Row], offset: int = 0) -> Iterator[Chunk]:
    remaining = iter(rows)
    while some := list(itertools.islice(remaining, _CHUNK_ROWS)):
        yield Chunk(offset, 0, some)
        offset += len(some)


def _lines(file: Path, offset: int, line: int, is_json: bool) -> Iterator[Chunk]:
    with open_lines(file, offset) as stream:
        while raw_lines := _some_lines(stream, file, line):
            rows = []
            for number, raw in enumerate(raw_lines, start=line):
                if (text := decode(raw, file, number).rstrip("\r\n")).strip():
                    where = f"{file}, line {number:,}"
                    rows.append(Row(_object_in(text, where) if is_json else text, where))
            yield Chunk(offset, line, rows)
            offset, line = offset + sum(map(len, raw_lines)), line + len(raw_lines)


def _some_lines(stream: IO[bytes], file: Path, line: int) -> list[bytes]:
    lines, size = list[bytes](), 0
    while size < _CHUNK_BYTES and (raw := stream.readline(_LONGEST_LINE)):
        if len(raw) == _LONGEST_LINE:
            raise UsageError(f"{file}, line {line + len(lines):,}: this is over 256 MiB. Split it.")
        lines.append(raw)
        size += len(raw)
    return lines


def _object_in(text: str, where: str) -> dict[str, Any]:
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it is nested too deeply")
        raise UsageError(f"{where}: this is not JSON ({cause}). Write one object a line.") from None
    return _checked(values, where)


def _checked(values: object, where: str) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise UsageError(f'{where}: this is not an object. Write rows such as {{"text": "..."}}.')
    return values


def _running_text(file: Path, offset: int, line: int) -> Iterator[Chunk]:
    """Chunks end by lines and characters, so that they are the same however the file was saved."""
    with open_lines(file, offset) as stream:
        while True:
            pieces, size, length, first_line = list[str](), 0, 0, line
            while length < _CHUNK_BYTES and (raw := _piece_of_line(stream)):
                pieces.append(decode(raw, file, line).replace("\r\n", "\n").replace("\r", "\n"))
                size, length, line = (
                    size + len(raw),
                    length + len(pieces[-1]),
                    line + raw.endswith(b"\n"),
                )
            if not pieces:
                return
            row = Row("".join(pieces), f"{file}, line {first_line:,}")
            closes = not stream.peek(1)  # type: ignore[attr-defined]
            yield Chunk(offset, first_line, [row], opens=offset == 0, closes=closes)
            offset += size


def _piece_of_line(stream: Any) -> bytes:
    """A file may be one endless line, which is then cut between two characters."""
    raw: bytes = stream.readline(16 * _CHUNK_BYTES)
    while not raw.endswith(b"\n") and (following := stream.peek(1)[:1]):
        if following != b"\n" and following[0] & 0xC0 != 0x80:
            break
        raw += stream.read(1)
    return raw


def _is_array(file: Path) -> bool:
    with open_lines(file) as stream:
        return stream.read(4096).lstrip().startswith(b"[")


def _array(file: Path) -> Iterator[Chunk]:
    with open_lines(file) as stream:
        text = decode(stream.read(), file)
    try:
        items = json.loads(text)
    except (ValueError, RecursionError) as error:
        where, cause = f"{file}, line {getattr(error, 'lineno', 1):,}", getattr(error, "msg", error)
        raise UsageError(f"{where}: this is not JSON ({cause}). Mend it.") from None
    places = (f"{file}, item {number:,}" for number in itertools.count(1))
    return in_chunks(Row(_checked(item, at), at) for item, at in zip(items, places, strict=False))


def _table(file: Path, columns: Sequence[str]) -> Iterator[Chunk]:
    from evenstep.data.table.reading import read_table

    table = read_table("data.path", str(file), columns)
    cells = zip(*table.columns.values(), strict=True)
    yield Chunk(0, 0, [], notes=table.notes)
    yield from in_chunks(
        Row(dict(zip(table.columns, row, strict=True)), table.where(number))
        for number, row in enumerate(cells)
    )


def _parquet(file: Path, start: int) -> Iterator[Chunk]:
    arrow, parquet = (needs(name, "files", str(file)) for name in ("pyarrow", "pyarrow.parquet"))

    def rows() -> Iterator[Row]:
        first = 0
        for group in range(opened.num_row_groups):
            count = opened.metadata.row_group(group).num_rows
            batches = opened.iter_batches(_CHUNK_ROWS, [group]) if first + count > start else ()
            values = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            for number, row in enumerate(values, start=first):
                if number >= start:
                    yield Row(row, f"{file}, row {number + 1:,}")
            first += count

    try:
        with open_bytes(file) as stream:
            opened = parquet.ParquetFile(stream)
            yield from in_chunks(rows(), start)
    except arrow.ArrowException as error:
        raise UsageError(f"{file} cannot be read as Parquet: {error}") from None
