"""A table as its files hold it, before any cell is given a meaning."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from evenstep.data.columns import find_column
from evenstep.errors import UsageError, listing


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
    columns: dict[str, list[Any]]
    """Text as it is written, or a typed format's own values. None where a cell is absent."""
    origins: list[Origin]
    notes: list[str] = field(default_factory=list)
    objections: list[str] = field(default_factory=list)
    """One for each header that looks like data."""
    has_semicolons: bool = False
    """Between its cells, as in countries where 1.234 is over a thousand."""
    has_sheets: bool = False

    @classmethod
    def numbered(cls, name: object, columns: Iterable[tuple[str, list[Any]]]) -> Self:
        """For a format that has rows but no lines."""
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
        """Append the rows of a table with the same columns, in any order."""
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
