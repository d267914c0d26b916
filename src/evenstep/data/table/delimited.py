"""CSV and TSV."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from evenstep.config.files import ReadOptions
from evenstep.data.sources import format_of, open_text
from evenstep.data.table.grid import TOP_ROWS, table_from
from evenstep.data.table.raw import RawTable
from evenstep.errors import UsageError

_DELIMITERS = "\t;,|"
"""The first wins a tie: commas turn up inside cells more often than semicolons do."""
_EXCEL_HINT = re.compile(rb'"?sep=([\t;,|])"?(?=[\r\n])', re.IGNORECASE)
_LONGEST_CELL = 2**31 - 1


class _QuotingError(UsageError):
    pass


def read_delimited(file: Path, expected: Collection[str], options: ReadOptions) -> RawTable:
    csv.field_size_limit(_LONGEST_CELL)
    with open_text(file, options) as text:
        content = text.read().encode()
    if hint := _EXCEL_HINT.match(content):
        delimiter, content = hint[1].decode(), content[hint.end() :]
    else:
        delimiter = "\t" if format_of(file) == ".tsv" else _likeliest_delimiter(content)

    def read(**dialect: Any) -> RawTable:
        rows = _rows(content, file, delimiter=delimiter, **dialect)
        return table_from(rows, str(file), "line", expected, options)

    try:
        table = read(skipinitialspace=_is_spaced_out(content, delimiter))
    except _QuotingError:
        if delimiter != "\t":
            raise
        table = read(quoting=csv.QUOTE_NONE)  # Many programs write TSV without any quoting.
        table.notes.append(f"In {file}, quotes do not enclose cells, so they are kept as text.")
    table.has_semicolons = delimiter == ";"
    return table


def _rows(content: bytes, file: Path, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """Each with the line on which it starts."""
    reader, line = csv.reader(_lines(content), strict=True, **dialect), 1
    try:
        for row in reader:
            if reader.line_num > line and dialect["delimiter"] == "\t" and "\t" in "".join(row):
                raise csv.Error  # Two stray quotes would swallow the rows between them.
            yield line, row
            line = reader.line_num + 1
    except csv.Error:
        raise _QuotingError(
            f"{file}, line {line:,}: a quote opens a cell here, and does not close at its end. "
            'Close it, and write a quote inside a cell as "".'
        ) from None


def _lines(content: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8")


def _top_rows(content: bytes, delimiter: str, **dialect: Any) -> list[list[str]]:
    reader = csv.reader(_lines(content), delimiter=delimiter, **dialect)
    return list(islice(filter(None, reader), TOP_ROWS))


def _likeliest_delimiter(content: bytes) -> str:
    """The one that gives the most rows of one width. csv.Sniffer is misled by decimal commas."""

    def agreeing_rows(delimiter: str) -> int:
        widths = Counter(map(len, _top_rows(content, delimiter, skipinitialspace=True)))
        single = widths.pop(1, 0)
        return most if (most := max(widths.values(), default=0)) > 1 or not single else 0

    return max(_DELIMITERS, key=agreeing_rows) if any(map(agreeing_rows, _DELIMITERS)) else ","


def _is_spaced_out(content: bytes, delimiter: str) -> bool:
    """As in `a, b, "c"`, where the spaces are no part of the cells."""
    rows = _top_rows(content, delimiter)
    return any(row[1:] and all(cell.startswith(" ") for cell in row[1:]) for row in rows[:1])
