"""The parsed rows of one split, which still know where in the files they stand."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from evenstep.config.tables import Missing
from evenstep.config.wording import counted
from evenstep.data.batches import Indices
from evenstep.data.table.parsing import Flags
from evenstep.data.table.raw import RawTable
from evenstep.errors import UsageError, listing


@dataclass(frozen=True)
class Rows:
    table: RawTable
    values: Mapping[str, NDArray[Any]]
    """By column: numbers [rows, width] with NaN for gaps, or labels [rows] with "" for gaps."""
    indices: Indices
    """Of these rows in `table`."""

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
    """Drop or refuse the rows whose gaps may not be filled. A target's never may."""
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
