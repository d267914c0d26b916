"""Parses a raw table's columns into arrays of numbers or labels."""

from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from evenstep.config.data import DecimalMark, Missing
from evenstep.config.wording import counted
from evenstep.data.batches import Indices
from evenstep.data.table.cells import (
    EITHER_WAY,
    ONLY_WITH,
    OTHER_MARK,
    RawTable,
    label_in,
    number_in,
    quoted,
    resembles_number,
    suits_float,
)
from evenstep.errors import UsageError, listing

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
_LARGEST = float(np.finfo(np.float32).max)
_NESTED = (list, tuple, dict, np.ndarray)


class Parser:
    """Parses the columns of one raw table, with the decimal mark that it shows."""

    def __init__(self, table: RawTable, decimal: DecimalMark | None) -> None:
        self.table = table
        self._given_mark = {"point": ".", "comma": ",", None: None}[decimal]
        self._attempts: dict[str, tuple[Floats, Flags]] = {}

    def holds_numbers(self, name: str) -> bool:
        """Whether most cells are numbers, so that a stray word is reported as a mistake."""
        values, is_word = self._attempt(name)
        cells = self.table.columns[name]
        words = Counter(map(str, compress(cells, is_word.tolist())))
        near = sum(count for word, count in words.items() if resembles_number(word))
        return bool(np.count_nonzero(~np.isnan(values)) + near >= words.total() - near)

    def is_empty(self, name: str) -> bool:
        values, is_word = self._attempt(name)
        return bool(np.isnan(values).all() and not is_word.any())

    def numbers(self, name: str, otherwise: str = "") -> Floats:
        """Returns [rows, numbers in a cell], with NaN for gaps. `otherwise` is a further fix."""
        values, is_word = self._attempt(name)
        if is_word.any():
            written = {".": " with a decimal point", ",": " with a decimal comma"}
            row = int(is_word.argmax())
            mark = self._mark_of(self._text_of(name)) or "."
            fits_other = number_in(self.table.columns[name][row], OTHER_MARK[mark])
            cause = "which is not a number" + ("" if fits_other is None else written[mark])
            raise self.refusal(name, row, f"{cause}. Write a plain number or nothing{otherwise}")
        if (is_huge := (np.abs(values) > _LARGEST).any(1)).any():
            cause = "which float32 cannot hold. Write a smaller number or nothing"
            raise self.refusal(name, int(is_huge.argmax()), cause)
        if not self._given_mark:
            self._refuse_doubtful_marks(name)
        return values

    def labels(self, name: str, as_written: bool) -> NDArray[np.object_]:
        cells = self.table.columns[name]
        try:
            spelled = {cell: label_in(cell, as_written) for cell in set(cells)}
        except TypeError:
            row = next(row for row, cell in enumerate(cells) if isinstance(cell, _NESTED))
            cause = "which is no single category. Write one word, or do without the column"
            raise self.refusal(name, row, cause) from None
        return np.array([spelled[cell] for cell in cells], dtype=object)

    def refusal(self, name: str, row: int, cause_and_fix: str) -> UsageError:
        cell = quoted(self.table.columns[name][row])
        return UsageError(f"{self.table.where(row)}: {name} holds {cell}, {cause_and_fix}.")

    def _attempt(self, name: str) -> tuple[Floats, Flags]:
        """Returns the numbers, and which cells hold something else."""
        if name not in self._attempts:
            self._attempts[name] = self._parse(name)
        return self._attempts[name]

    def _parse(self, name: str) -> tuple[Floats, Flags]:
        cells = self.table.columns[name]
        no_words = np.zeros(len(cells), dtype=bool)
        first = next((cell for cell in cells if cell is not None), None)
        if isinstance(first, list | np.ndarray):
            return self._parse_lists(name, first), no_words
        text = self._text_of(name)
        mark = self._mark_of(text) or "."
        if suits_float(text, mark):  # A shortcut for columns with nothing but numbers.
            pointed = cells if mark == "." else (cell.replace(",", ".") for cell in cells)
            with suppress(ValueError, TypeError, AttributeError, OverflowError):
                return np.fromiter(map(float, pointed), np.float64)[:, None], no_words
        parsed = [number_in(cell, mark) for cell in cells]
        is_word = np.array([number is None for number in parsed])
        return np.array(parsed, dtype=np.float64)[:, None], is_word

    def _parse_lists(self, name: str, first: Any) -> Floats:
        cells = self.table.columns[name]
        row = next(row for row, cell in enumerate(cells) if cell is first)
        try:
            values = np.full((len(cells), max(np.size(first), 1)), np.nan)
            for row, cell in enumerate(cells):
                if cell is not None:
                    values[row] = np.asarray(cell, dtype=np.float64).reshape(values.shape[1])
        except (ValueError, TypeError, OverflowError):
            cause = (
                "but its lists must all hold equally many numbers. Mend it, or leave the column "
                "out with data.ignore"
            )
            raise self.refusal(name, row, cause) from None
        return values

    def _text_of(self, name: str) -> str:
        """Returns a line for each cell of text, so that one search covers the column."""
        cells = self.table.columns[name]
        try:
            return "\n".join(cells)
        except TypeError:
            return "\n".join(cell for cell in cells if isinstance(cell, str))

    def _mark_of(self, text: str) -> str | None:
        """Returns the decimal mark that a column shows, or else the table. None if in doubt."""
        if self._given_mark or not ("." in text or "," in text):
            return self._given_mark or "."
        if len(shown := _marks_shown(text)) > 1:
            return max(OTHER_MARK, key=lambda mark: len(ONLY_WITH[mark].findall(text)))
        shown = shown or self._marks_of_table
        if len(shown) == 1:
            return min(shown)
        return None if shown or self.table.has_semicolons else "."

    @cached_property
    def _marks_of_table(self) -> set[str]:
        return {mark for name in self.table.columns for mark in _marks_shown(self._text_of(name))}

    def _refuse_doubtful_marks(self, name: str) -> None:
        """Refuses 1,234 unless it stands next to the likes of 1,234.5 or 1,234,567."""
        text = self._text_of(name)
        mark = self._mark_of(text)
        for sign in OTHER_MARK:
            if sign == mark or sign not in text or not (doubt := EITHER_WAY[sign].search(text)):
                continue
            if mark and any(sign in number for number in ONLY_WITH[mark].findall(text)):
                continue
            cells, number = self.table.columns[name], doubt[0].strip()
            row = next(row for row, cell in enumerate(cells) if number in str(cell).split())
            fraction, whole = number.replace(sign, "."), number.replace(sign, "")
            settings = ["data.decimal=point", "data.decimal=comma"][:: 1 if sign == "." else -1]
            cause = (
                f"which can mean {fraction} ({settings[0]}) or {whole} ({settings[1]}). Set one "
                "of these, or save the numbers with a decimal point and no thousands separator"
            )
            raise self.refusal(name, row, cause)


def _marks_shown(text: str) -> set[str]:
    return {mark for mark in OTHER_MARK if mark in text and ONLY_WITH[mark].search(text)}


@dataclass(frozen=True)
class Rows:
    """The parsed rows of one split, which still know where in the files they stand."""

    table: RawTable
    values: Mapping[str, NDArray[Any]]
    """By column: numbers [rows, width] with NaN for gaps, or labels [rows] with "" for gaps."""
    indices: Indices
    """The places of these rows in `table`."""

    @classmethod
    def whole(cls, table: RawTable, values: Mapping[str, NDArray[Any]]) -> Self:
        return cls(table, values, np.arange(len(table)))

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, chosen: Indices | Flags) -> Self:
        values = {name: column[chosen] for name, column in self.values.items()}
        return type(self)(self.table, values, self.indices[chosen])

    def first(self, flagged: Flags) -> str:
        return self.table.where(int(self.indices[flagged.argmax()]))

    def is_numeric(self, name: str) -> bool:
        return self.values[name].ndim == 2

    def gaps(self, name: str) -> Flags:
        column = self.values[name]
        return np.asarray(np.isnan(column).any(1) if self.is_numeric(name) else column == "")


def settle_gaps(rows: Rows, missing: Missing, targets: Collection[str], notes: list[str]) -> Rows:
    """Drops or refuses the rows whose gaps may not be filled. A target's never may."""
    names = targets if missing == "fill" else rows.values
    gaps = {name: flags for name in names if (flags := rows.gaps(name)).any()}
    if not gaps:
        return rows
    incomplete: Flags = np.any(list(gaps.values()), axis=0)
    count, where = counted(int(incomplete.sum()), "row"), rows.first(incomplete)
    if missing != "drop":
        name = next(name for name, flags in gaps.items() if flags[incomplete.argmax()])
        fix = "drop" if name in targets else "fill or drop"
        raise UsageError(
            f"{where}: the value of {name} is missing ({count} with gaps in all). Fill it in, or "
            f"set data.missing to {fix}."
        )
    if incomplete.all():
        raise UsageError(
            f"data.missing=drop leaves no row of {rows.table.name}. The gaps are in "
            f"{listing(gaps)}. Leave out the emptiest columns with data.ignore."
        )
    notes.append(f"Dropped {count} with gaps in {listing(gaps)}, from {where}.")
    return rows.take(~incomplete)
