"""How one column becomes part of a tensor, with all that was fitted for it."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from evenstep.config.tables import Scaling
from evenstep.config.wording import counted
from evenstep.data.batches import Indices
from evenstep.data.columns import plain
from evenstep.data.digests import Digests, of_rows, of_texts
from evenstep.data.labels import Meaning
from evenstep.data.table.parsing import Floats, Parser
from evenstep.data.table.raw import quoted
from evenstep.data.table.rows import Rows
from evenstep.data.table.spelling import natural_order
from evenstep.errors import UsageError, listing


class Numbers(BaseModel, frozen=True):
    """Each tuple has one entry, or one for each place in a column of lists."""

    kind: Literal["numbers"] = "numbers"
    name: str
    fill: tuple[float, ...]
    shift: tuple[float, ...]
    scale: tuple[float, ...]

    @classmethod
    def fit(cls, name: str, train: Rows, scaling: Scaling) -> Self:
        values = train.values[name]
        if np.isnan(values).all(0).any():
            raise UsageError(
                f"{train.table.name}: {name} has no value in any training row. Fill it in, or "
                "leave the column out."
            )
        fill = np.nanmedian(values, axis=0)
        filled = np.where(np.isnan(values), fill, values)
        shift, scale = np.zeros_like(fill), np.ones_like(fill)
        if scaling != "none":
            spread = np.ptp(filled, axis=0)
            shift = filled.mean(0) if scaling == "standard" else filled.min(0)
            # A constant's deviation is rounding error, which must not be blown up.
            scale = np.where(spread, filled.std(0) if scaling == "standard" else spread, 1)
        return cls(name=name, fill=fill.tolist(), shift=shift.tolist(), scale=scale.tolist())

    @property
    def width(self) -> int:
        return len(self.fill)

    def parse(self, parser: Parser, column: str) -> Floats:
        if parser.is_empty(column):  # It does not show how long its lists would be.
            return np.full((len(parser.table), self.width), np.nan)
        if (values := parser.numbers(column)).shape[1] != self.width:
            cause = f"but in training it held {counted(self.width, 'number')}. Make them agree"
            raise parser.refusal(column, 0, cause)
        return values

    def encode(self, rows: Rows, notes: list[str]) -> NDArray[np.float32]:
        values = rows.values[self.name]
        if (gaps := rows.gaps(self.name)).any():
            values = np.where(np.isnan(values), self.fill, values)
            median = f"median ({self.fill[0]:g})" if self.width == 1 else "medians"
            notes.append(
                f"Filled {counted(int(gaps.sum()), 'gap')} in {self.name} with the training "
                f"{median}, from {rows.first(gaps)}."
            )
        # Adding zero turns -0.0, which only some formats keep, into 0.0.
        return np.asarray((values - self.shift) / self.scale + 0.0, dtype=np.float32)

    def meanings(self) -> list[Meaning]:
        """Says what each place in the tensor holds."""
        names = [f"{self.name}[{place}]" for place in range(self.width)]
        places = zip(names if self.width > 1 else [self.name], self.shift, self.scale, strict=True)
        return [Meaning(plain(name), (shift, scale)) for name, shift, scale in places]

    def digests(self, values: Floats) -> Digests:
        # Rounded to about ten digits, since pandas and Excel change the last ones when they save.
        bits = np.where(np.isnan(values), np.inf, values + 0.0).view(np.uint64)
        return of_rows((bits + np.uint64(2**19)) >> np.uint64(20))


class Categories(BaseModel, frozen=True):
    kind: Literal["categories"] = "categories"
    name: str
    labels: tuple[str, ...]
    """With "" for a gap, if training had one."""
    as_written: bool
    """Whether words such as NA are labels, instead of gaps."""

    @classmethod
    def fit(cls, name: str, parts: Iterable[Rows], as_written: bool) -> Self:
        labels = {label for rows in parts for label in rows.values[name].tolist()}
        ordered = tuple(sorted(labels, key=natural_order))
        return cls(name=name, labels=ordered, as_written=as_written)

    @property
    def width(self) -> int:
        return len(self.labels)

    def parse(self, parser: Parser, column: str) -> NDArray[Any]:
        return parser.labels(column, self.as_written)

    def encode(self, rows: Rows, notes: list[str]) -> NDArray[np.bool_]:
        """One-hot. A category that training did not see is all zeros."""
        codes = self._codes(rows)
        if "" in self.labels and (gaps := rows.gaps(self.name)).any():
            notes.append(
                f"Made a category of {counted(int(gaps.sum()), 'gap')} in {self.name}, from "
                f"{rows.first(gaps)}."
            )
        if (unseen := codes < 0).any():
            labels = sorted(set(rows.values[self.name][unseen]), key=natural_order)
            notes.append(
                f"No training row has {listing(map(quoted, labels), 5)} in {self.name}, so that "
                f"input is all zeros in {counted(int(unseen.sum()), 'row')}, from "
                f"{rows.first(unseen)}."
            )
        return np.asarray(codes[:, None] == np.arange(self.width))

    def meanings(self) -> list[Meaning]:
        return [Meaning(f"{plain(self.name)}={label}") for label in self.labels]

    def digests(self, values: NDArray[Any]) -> Digests:
        labels = values.tolist()
        numbers = {label: number for number, label in enumerate(set(labels))}
        return of_texts(numbers)[np.fromiter(map(numbers.get, labels), np.int64, len(labels))]

    def classes(self, rows: Rows) -> Indices:
        codes = self._codes(rows)
        if (unseen := codes < 0).any():
            label = quoted(rows.values[self.name][unseen][0])
            raise UsageError(
                f"{rows.first(unseen)}: {self.name} holds {label}, but the run's classes are "
                f"{listing(self.labels)}. Correct the row, or remove it."
            )
        return codes

    def _codes(self, rows: Rows) -> Indices:
        code_of = {label: code for code, label in enumerate(self.labels)}
        labels = rows.values[self.name].tolist()
        return np.array([code_of.get(label, -1) for label in labels], dtype=np.int64)


Encoder = Annotated[Numbers | Categories, Field(discriminator="kind")]
