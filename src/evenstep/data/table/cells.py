"""A table as its files hold it, and what one cell means: a number, a category or a gap."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, time
from decimal import Decimal
from functools import lru_cache
from typing import Any, Self

import numpy as np

from evenstep.data.sources import find_column
from evenstep.errors import UsageError, listing

OTHER_MARK = {".": ",", ",": "."}
"""Where one is the decimal mark, the other groups thousands."""

_GAPS = frozenset(("", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "\\n", "?"))
_GAPS_AMONG_NUMBERS = _GAPS | {"none", "-", "--", "–", "—", "."}
_TRUTHS = {"false": 0.0, "true": 1.0}
_SPACERS = " \xa0\u202f\u2009'\u2019"
_WHOLE_WITH_ZEROS = re.compile(r"(-?\d+)[.,](?:00?|0{4,})")
_TRIMMINGS = "$€£¥%()-− \xa0\u202f"


def _number_pattern(mark: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}(?:[{OTHER_MARK[mark]}{_SPACERS}]\d{{3}})+"
    return rf"[-+−]?(?:(?:{grouped}|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"


def _whole_line(pattern: str, unless: str = "(?!)") -> re.Pattern[str]:
    return re.compile(rf"^[^\S\n]*+(?!{unless}[^\S\n]*$){pattern}[^\S\n]*$", re.MULTILINE)


_NUMBER = {mark: re.compile(_number_pattern(mark)) for mark in OTHER_MARK}
ONLY_WITH = {
    mark: _whole_line(_number_pattern(mark), unless=_number_pattern(other))
    for mark, other in OTHER_MARK.items()
}
"""By decimal mark, finds lines that are numbers with no other: 1.5, 0.125 and 1,234.5."""
EITHER_WAY = {mark: _whole_line(rf"[-+−]?[1-9]\d{{0,2}}[{mark}]\d{{3}}") for mark in OTHER_MARK}
"""Finds lines in which a mark could be the decimal one or group thousands: 1,234."""


def number_in(cell: Any, mark: str) -> float | None:
    """Returns a cell's number: NaN for a gap, and None for what is no number."""
    if isinstance(cell, str):
        return _number_in_text(cell, mark)
    if isinstance(cell, int | float | Decimal):
        return float(Decimal(cell))  # A huge integer becomes infinity instead of raising.
    return math.nan if cell is None else None


@lru_cache(4096)
def _number_in_text(cell: str, mark: str) -> float | None:
    if suits_float(cell, mark):
        try:
            return float(cell.replace(mark, "."))
        except ValueError:
            pass
    word = cell.strip().lower()
    if _NUMBER[mark].fullmatch(word):
        return float(word.translate(str.maketrans(mark + "−", ".-", OTHER_MARK[mark] + _SPACERS)))
    return math.nan if word in _GAPS_AMONG_NUMBERS else _TRUTHS.get(word)


def suits_float(text: str, mark: str) -> bool:
    """Whether `float` can be trusted with it. It would read 2024_01 as a number."""
    return OTHER_MARK[mark] not in text and "_" not in text


def resembles_number(word: str) -> bool:
    """Whether a word is like $5 or 12%, which nobody means as a category."""
    return any(number.fullmatch(word.strip(_TRIMMINGS)) for number in _NUMBER.values())


def label_in(cell: object, as_written: bool) -> str:
    """Returns a label spelt alike in every format, or "" for a gap. `as_written` keeps NA."""
    if isinstance(cell, float) and math.isnan(cell):
        return ""
    text = str(json_safe(cell)).encode(errors="replace").decode()  # JSON allows half an emoji.
    label = unicodedata.normalize("NFC", " ".join(text.split()))
    word = label.lower()
    if cell is None or (word in _GAPS and not as_written):
        return ""
    if whole := _WHOLE_WITH_ZEROS.fullmatch(label):
        return whole[1]
    return word if word in _TRUTHS else label


def natural_order(label: str) -> tuple[float, list[Any], str]:
    """Returns a sort key: numbers by their value, and then words, size-2 before size-10."""
    number = number_in(label, ".")
    pieces = re.split(r"([0-9]{1,18})", label.casefold())
    parts = [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]
    return math.inf if number is None or math.isnan(number) else number, parts, label


def json_safe(cell: Any) -> Any:
    match cell:
        case None | str() | int():
            return cell
        case float():
            return cell if math.isfinite(cell) else None
        case np.ndarray():
            return json_safe(cell.tolist())
        case list() | tuple():
            return [json_safe(item) for item in cell]
        case dict():
            return {str(name): json_safe(item) for name, item in cell.items()}
        case bytes():
            return cell.decode(errors="replace")
        case datetime() if cell.time() == time():  # Sheets store a day as its midnight.
            return str(cell.date())
    return str(cell)


@dataclass(frozen=True)
class Origin:
    """Where a stretch of rows comes from."""

    name: str
    unit: str
    """`line` or `row`."""
    numbers: Sequence[int]

    def at(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number:,}"


@dataclass
class RawTable:
    """A table as its files hold it, before any cell is given a meaning."""

    columns: dict[str, list[Any]]
    """Text as it is written, or a typed format's own values. None where a cell is absent."""
    origins: list[Origin]
    notes: list[str] = field(default_factory=list)
    objections: list[str] = field(default_factory=list)
    """One for each header that looks like data."""
    has_semicolons: bool = False
    """Whether semicolons part its cells, as in countries where 1.234 is over a thousand."""
    has_sheets: bool = False

    @classmethod
    def numbered(cls, name: object, columns: Iterable[tuple[str, list[Any]]]) -> Self:
        """Builds a table from a format that has rows but no lines."""
        pairs = list(columns)
        names = distinct_names([column for column, _ in pairs], where=str(name))
        size = len(pairs[0][1]) if pairs else 0
        origin = Origin(str(name), "row", range(1, size + 1))
        return cls(dict(zip(names, (cells for _, cells in pairs), strict=True)), [origin])

    def __len__(self) -> int:
        return sum(len(origin.numbers) for origin in self.origins)

    @property
    def name(self) -> str:
        return self.origins[0].name

    def where(self, row_index: int) -> str:
        for origin in self.origins:
            if row_index < len(origin.numbers):
                return origin.at(origin.numbers[row_index])
            row_index -= len(origin.numbers)
        raise IndexError(row_index)

    def extend(self, other: Self) -> None:
        """Appends the rows of a table with the same columns, in any order."""
        own = {name: find_column(name, self.columns) or name for name in other.columns}
        if sorted(own.values()) != sorted(self.columns):
            if doubts := self.objections + other.objections:
                raise UsageError(doubts[0])
            raise UsageError(
                f"{other.name} has the columns {listing(other.columns)}, but {self.name} has "
                f"{listing(self.columns)}. Give all files the same columns, or name fewer files."
            )
        for name, cells in other.columns.items():
            self.columns[own[name]] += cells
        self.origins += other.origins
        self.notes += other.notes
        self.objections += other.objections
        self.has_semicolons |= other.has_semicolons
        self.has_sheets |= other.has_sheets


def distinct_names(header: Iterable[object], where: str) -> list[str]:
    names = [" ".join(str(cell).split()) for cell in header]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(
            f"{where}: several columns are named {listing(repeated)}. Start the table with a "
            "header that gives each column a name of its own, or set data.header if it has none."
        )
    return names


def quoted(cell: object) -> str:
    text = str(cell).strip()
    return repr(text if len(text) <= 40 else text[:40] + "…")
