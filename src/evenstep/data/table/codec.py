"""What a run remembers of its table."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from evenstep.config.files import ReadOptions
from evenstep.config.tables import DecimalMark, Missing
from evenstep.config.wording import counted
from evenstep.data.arrays import Arrays
from evenstep.data.codec import Inputs, Targets
from evenstep.data.columns import find_column, plain
from evenstep.data.digests import Digested, of_rows, paired
from evenstep.data.labels import following_labels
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
        digested = partial(self._digested, rows.values)
        if isinstance(self.outputs, Categories):
            classes = torch.from_numpy(self.outputs.classes(rows))
            return Arrays(inputs, classes, self.outputs.width, digested=digested)
        targets = _side_by_side(self.outputs, rows, notes).squeeze(1)
        return Arrays(inputs, targets, digested=digested)

    def _digested(self, values: Mapping[str, NDArray[Any]]) -> Digested:
        inputs = sorted(self.inputs, key=lambda encoder: plain(encoder.name))
        cells = np.stack([e.digests(values[e.name]).astype(np.uint32) for e in inputs], axis=1)
        targets = np.stack([e.digests(values[e.name]) for e in self.target_encoders], axis=1)
        scheme = json.dumps([f"{plain(encoder.name)} ({encoder.kind})" for encoder in inputs])
        return Digested(scheme, paired(of_rows(cells), of_rows(targets)), cells)

    def following(self, earlier: Self, extends: bool, keeps_scales: bool) -> Self:
        """Returns this encoding, with the scales, categories and order of an earlier run's.

        If it `extends` that one, it also keeps the categories that this table lacks.
        """

        def follow(new: Encoder, old: Encoder | None) -> Encoder:
            if isinstance(new, Categories) and isinstance(old, Categories):
                labels = tuple(dict.fromkeys(old.labels + new.labels))
                is_kept = extends or set(old.labels) == set(new.labels)
                return new.model_copy(update={"labels": labels}) if is_kept else new
            if isinstance(new, Numbers) and isinstance(old, Numbers) and keeps_scales:
                return old.model_copy(update={"name": new.name}) if old.width == new.width else new
            return new

        def all_of(news: Sequence[Encoder], olds: Sequence[Encoder]) -> tuple[Any, ...]:
            places = {old.name: place for place, old in enumerate(olds)}
            found = {new.name: places.get(find_column(new.name, places) or "", -1) for new in news}
            if -1 not in found.values():
                news = sorted(news, key=lambda new: found[new.name])
            return tuple(follow(new, (*olds, None)[found[new.name]]) for new in news)

        outputs = self.outputs
        if isinstance(outputs, Categories):
            labels = following_labels(outputs.labels, earlier.targets.labels, extends)
            outputs = outputs.model_copy(update={"labels": labels})
        else:
            outputs = all_of(outputs, earlier.target_encoders)
        inputs = all_of(self.inputs, earlier.inputs)
        return self.model_copy(update={"inputs": inputs, "outputs": outputs})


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
