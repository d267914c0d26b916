"""What a run remembers of its table."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Self

import numpy as np
import torch
from pydantic import BaseModel, ValidationError

from evenstep.config.files import ReadOptions
from evenstep.config.tables import DecimalMark, Missing
from evenstep.config.wording import counted
from evenstep.data.arrays import Arrays
from evenstep.data.codec import Inputs, Targets
from evenstep.data.columns import find_column
from evenstep.data.table.encoders import Categories, Encoder, Numbers
from evenstep.data.table.parsing import Parser
from evenstep.data.table.reading import read_table
from evenstep.data.table.rows import Rows, settle_gaps
from evenstep.data.table.spelling import json_safe
from evenstep.errors import UsageError, choices

_FILE = "table.json"


class Codec(BaseModel, frozen=True):
    format: Literal[1] = 1
    inputs: tuple[Encoder, ...]
    outputs: Categories | tuple[Numbers, ...]
    missing: Missing
    decimal: DecimalMark | None

    @property
    def targets(self) -> Targets:
        if isinstance(self.outputs, Categories):
            return Targets((self.outputs.name,), labels=self.outputs.labels)
        names = tuple(
            f"{output.name}[{place}]" if output.width > 1 else output.name
            for output in self.outputs
            for place in range(output.width)
        )
        shift = tuple(value for output in self.outputs for value in output.shift)
        scale = tuple(value for output in self.outputs for value in output.scale)
        is_scaled = any(shift) or set(scale) != {1}
        return Targets(names, shift=shift, scale=scale) if is_scaled else Targets(names)

    @property
    def target_encoders(self) -> tuple[Encoder, ...]:
        return (self.outputs,) if isinstance(self.outputs, Categories) else self.outputs

    @property
    def summary(self) -> str:
        inputs = counted(sum(encoder.width for encoder in self.inputs), "input")
        if isinstance(self.outputs, Categories):
            return f"{inputs}, {counted(self.outputs.width, 'class', 'classes')}"
        return f"{inputs}, {counted(len(self.targets.names), 'target')}"

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _FILE).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> Self:
        file = folder / _FILE
        try:
            return cls.model_validate_json(file.read_bytes())
        except OSError as error:
            raise UsageError(f"{file} cannot be read: {error.strerror}. Restore it.") from None
        except ValidationError as error:
            if any(problem["loc"] == ("format",) for problem in error.errors()):
                raise UsageError(f"{file} is from a newer Evenstep. Upgrade this one.") from None
            raise UsageError(f"{file} is damaged. Restore it, or train again.") from None

    def read(self, source: str, options: ReadOptions | None = None) -> Inputs:
        table = read_table("INPUT", source, [encoder.name for encoder in self.inputs], options)
        notes = list(table.notes)
        rows = parse_like(self.inputs, Parser(table, self.decimal))
        if self.missing == "error":  # Otherwise gaps are filled: each row is owed a prediction.
            settle_gaps(rows, self.missing, (), notes)
        dataset = Arrays(_side_by_side(self.inputs, rows, notes), torch.zeros(len(rows)))
        shown = {name: list(map(json_safe, cells)) for name, cells in table.columns.items()}
        return Inputs(dataset, shown, tuple(notes))

    def encode(self, rows: Rows, notes: list[str]) -> Arrays:
        inputs = _side_by_side(self.inputs, rows, notes)
        if isinstance(self.outputs, Categories):
            return Arrays(inputs, torch.from_numpy(self.outputs.classes(rows)), self.outputs.width)
        return Arrays(inputs, _side_by_side(self.outputs, rows, notes).squeeze(1))


def parse_like(encoders: Iterable[Encoder], parser: Parser) -> Rows:
    """Each column under the name, and as the type, that it had in training."""
    table, values = parser.table, {}
    for encoder in encoders:
        if (column := find_column(encoder.name, table.columns)) is None:
            raise UsageError(
                f"{table.name} lacks the training data's column {encoder.name}. "
                f"{choices(encoder.name, table.columns)}"
            )
        values[encoder.name] = encoder.parse(parser, column)
    return Rows.whole(table, values)


def _side_by_side(encoders: Iterable[Encoder], rows: Rows, notes: list[str]) -> torch.Tensor:
    blocks = [encoder.encode(rows, notes) for encoder in encoders]
    return torch.from_numpy(np.concatenate(blocks, axis=1, dtype=np.float32))
