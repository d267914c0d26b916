"""From the rows of a CSV file or a sheet to named columns: titles, the header and empty rows."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from evenstep.config.wording import counted
from evenstep.data.columns import plain
from evenstep.data.table.raw import Origin, RawTable, distinct_names, quoted
from evenstep.errors import UsageError

Row = Sequence[Any]
TOP_ROWS = 50
"""The header is among these."""


def table_from(
    rows: Iterable[tuple[int, Row]], name: str, unit: str, expected: Collection[str]
) -> RawTable:
    """`rows` come with their numbers. `expected` columns tell the header from a title."""
    numbers: list[int] = []
    empty: list[int] = []
    origin = Origin(name, unit, numbers)
    filled = _without_empty(rows, empty)
    if not (top := list(islice(filled, TOP_ROWS))):
        raise UsageError(f"{name} is empty. A table has a header, and then a row for each sample.")
    start = _header_index([row for _, row in top], expected)
    header_number, header = top[start]
    width = _reach(header)

    cells: list[Any] = []  # One flat list is much quicker to fill and to slice than many.
    for number, row in chain(top[start + 1 :], filled):
        if len(row) != width:
            if len(row) < width or _reach(row) > width:
                raise _ragged(origin, number, max(_reach(row), min(len(row), width)), width)
            row = row[:width]
        cells += row
        numbers.append(number)

    named = [index for index in range(width) if not _is_blank(header[index])]
    names = distinct_names([header[index] for index in named], origin.at(header_number))
    columns = {column: cells[index::width] for column, index in zip(names, named, strict=True)}
    notes = [
        f"{origin.at(number)} is above the header, and is skipped: {quoted(row[_reach(row) - 1])}."
        for number, row in top[:start]
    ]
    for index in sorted(set(range(width)) - set(named)):
        if not _reach(cells[index::width]):
            continue
        if index > named[0]:
            where = origin.at(header_number)
            raise UsageError(f"{where}: column {index + 1} has values but no name. Give it one.")
        # This is how pandas and R write their row numbers.
        notes.append(f"In {name}, column {index + 1} has no name, and is not read.")
    if empty:
        notes.append(f"Skipped {counted(len(empty), 'empty row')}, from {origin.at(empty[0])}.")
    return RawTable(columns, [origin], notes)


def mentions(row: Row, names: Collection[str]) -> bool:
    return not {plain(name) for name in names}.isdisjoint(map(plain, row))


def _header_index(top: list[Row], expected: Collection[str]) -> int:
    """A title is narrower than most rows are, and names no column."""
    reaches = Counter(map(_reach, top))
    usual = max(reaches, key=lambda reach: (reaches[reach], reach))
    marks = []
    for row in top:
        marks.append((mentions(row, expected), _reach(row) >= usual))
        if sum(not _is_blank(cell) for cell in row) >= max(usual, 3):
            break  # No title is this full, so what follows is data, whatever it says.
    return marks.index(max(marks))


def _without_empty(rows: Iterable[tuple[int, Row]], empty: list[int]) -> Iterator[tuple[int, Row]]:
    for number, row in rows:
        if all(map(_is_blank, row)):
            empty.append(number)
        else:
            yield number, row


def _is_blank(cell: object) -> bool:
    return not cell.strip() if isinstance(cell, str) else cell is None


def _reach(row: Row) -> int:
    """The length without empty cells at the end."""
    return next((end for end in range(len(row), 0, -1) if not _is_blank(row[end - 1])), 0)


def _ragged(origin: Origin, number: int, found: int, width: int) -> UsageError:
    fix = "Add the missing cells, even if empty, or remove the row"
    if found > width:
        fix = "Name every column, and in a text file put quotes around cells that hold a separator"
    return UsageError(
        f"{origin.at(number)}: this row has {counted(found, 'cell')}, and the header has {width}. "
        f"{fix}."
    )
