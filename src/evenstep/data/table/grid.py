"""From the rows of a CSV file or a sheet to named columns: titles, the header and empty rows."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from typing import Any

from evenstep.config.files import ReadOptions
from evenstep.config.wording import counted
from evenstep.data.columns import plain
from evenstep.data.table.doubts import SAMPLED_ROWS, header_objection, looks_like_data
from evenstep.data.table.raw import Origin, RawTable, distinct_names, quoted
from evenstep.data.table.spelling import resembles_number
from evenstep.errors import UsageError, listing

Row = Sequence[Any]
TOP_ROWS = 50
"""The header is among these."""


def table_from(
    rows: Iterable[tuple[int, Row]],
    name: str,
    unit: str,
    expected: Collection[str],
    options: ReadOptions,
) -> RawTable:
    """`rows` come with their numbers. `expected` columns tell the header from a title."""
    numbers: list[int] = []
    empty: list[int] = []
    origin = Origin(name, unit, numbers)
    filled = _without_empty(rows, empty)
    if not (top := list(islice(filled, TOP_ROWS))):
        raise UsageError(f"{name} is empty. A table has a header, and then a row for each sample.")
    start, given = _find_start(top, expected, options, origin)
    header_number, header = top[start][0], given or top[start][1]
    body = [*top[start + (given is None) :], *islice(filled, SAMPLED_ROWS)]
    objections = []
    if options.header is None:
        below = list(zip_longest(*(row[: len(header)] for _, row in body)))
        if looks_like_data(header[: len(below)], below):
            objections.append(header_objection(origin.at(header_number), header))
    try:
        columns, notes = _columns(header, header_number, chain(body, filled), origin, numbers)
    except UsageError as error:
        raise UsageError("\n".join([*objections, str(error)])) from None
    above = "the table" if given else "the header"
    notes[:0] = [
        f"{origin.at(number)} is above {above}, and is skipped: {quoted(row[_reach(row) - 1])}."
        for number, row in top[:start]
    ]
    if empty:
        notes.append(f"Skipped {counted(len(empty), 'empty row')}, from {origin.at(empty[0])}.")
    return RawTable(columns, [origin], notes, objections)


def _find_start(
    top: list[tuple[int, Row]], expected: Collection[str], options: ReadOptions, origin: Origin
) -> tuple[int, Row | None]:
    """Returns the first row below the titles, and the columns' names unless that row has them."""
    rows = [row for _, row in top]
    if options.header is None or options.header is True:
        return _header_index(rows, expected), None
    start = _title_count(rows)
    if _repeats(rows[start], options.header or ()):
        return start, None
    return start, _given_header(rows[start:], options, origin.at(top[start][0]))


def _columns(
    header: Row,
    header_number: int,
    rows: Iterable[tuple[int, Row]],
    origin: Origin,
    numbers: list[int],
) -> tuple[dict[str, list[Any]], list[str]]:
    """Returns the named columns and notes on the others, and adds each row to `numbers`."""
    width = _reach(header)
    cells: list[Any] = []  # One flat list is much quicker to fill and to slice than many.
    for number, row in rows:
        if len(row) != width:
            if len(row) < width or _reach(row) > width:
                raise _ragged(origin, number, max(_reach(row), min(len(row), width)), width)
            row = row[:width]
        cells += row
        numbers.append(number)

    named = [index for index in range(width) if not _is_blank(header[index])]
    names = distinct_names([header[index] for index in named], origin.at(header_number))
    columns = {column: cells[index::width] for column, index in zip(names, named, strict=True)}
    notes = []
    for index in sorted(set(range(width)) - set(named)):
        if not _reach(cells[index::width]):
            continue
        if index > named[0]:
            where = origin.at(header_number)
            raise UsageError(f"{where}: column {index + 1} has values but no name. Give it one.")
        # This is how pandas and R write their row numbers.
        notes.append(f"In {origin.name}, column {index + 1} has no name, and is not read.")
    return columns, notes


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


def _title_count(top: list[Row]) -> int:
    """Counts the titles above rows that have no header: short lines, or a lone cell of words."""
    width = _usual_width(top)

    def is_title(row: Row) -> bool:
        is_lone = width > 2 and _reach(row) == 1
        return (is_lone or len(row) < width) and not resembles_number(str(row[0]))

    return next((index for index, row in enumerate(top) if not is_title(row)), 0)


def _usual_width(top: list[Row]) -> int:
    widths = Counter(map(len, top))
    return max(widths, key=lambda width: (widths[width], width))


def _repeats(row: Row, names: Collection[str]) -> bool:
    """Whether a row is a header with these names, as one file among headerless ones may have."""
    words = {plain(name) for name in names if not resembles_number(name)}
    return 2 * len(words & set(map(plain, row))) > min(len(names), _reach(row))


def _given_header(top: list[Row], options: ReadOptions, where: str) -> Row:
    width, filled = _usual_width(top), max(map(_reach, top))
    names = options.header
    if not isinstance(names, tuple) or (options.may_be_wider and width > len(names)):
        return numbered_names(width)
    optional = set(map(plain, options.optional))
    for header in (names, [name for name in names if plain(name) not in optional]):
        if min(filled, width) <= len(header) <= width:
            return header
    raise UsageError(
        f"{where}: the rows have {counted(width, 'cell')}, and the columns are {listing(names)}. "
        "Name each of the file's columns in data.header."
    )


def numbered_names(count: int) -> tuple[str, ...]:
    return tuple(f"column{number}" for number in range(1, count + 1))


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
