"""What a run remembers of its data, so that new inputs are treated as the training data was."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

from evenstep.data.batches import Indexed
from evenstep.protocols import Vocabulary


@dataclass(frozen=True)
class Wishes:
    """What the task and the model ask of the data."""

    task: str = "classification"
    """`classification`, `regression`, `causal_lm` or `custom`."""
    tokenizer: str | None = None
    """The folder of a pretrained model's own."""


@dataclass(frozen=True)
class Targets:
    """How to read a model's outputs."""

    names: tuple[str, ...] = ()
    labels: tuple[str, ...] | None = None
    """Of the classes, in the order of the logits."""
    shift: tuple[float, ...] | None = None
    scale: tuple[float, ...] | None = None
    """With `shift`, for each target: the user's value is `output × scale + shift`."""


@dataclass(frozen=True)
class Inputs:
    """New samples to predict."""

    dataset: Indexed
    """Of pairs, whose targets mean nothing."""
    columns: Mapping[str, Sequence[Any]]
    """Shown beside each prediction, to tell which sample it is for."""
    notes: tuple[str, ...] = ()


class Codec(Protocol):
    @property
    def targets(self) -> Targets: ...

    def save(self, folder: Path) -> None:
        """As JSON or other plain data, with no path of this machine."""

    @classmethod
    def load(cls, folder: Path) -> Self: ...

    def read(self, source: str) -> Inputs:
        """`source` is the INPUT of `evenstep predict`."""


@dataclass(frozen=True)
class Loaded:
    splits: Mapping[str, Any]
    codec: Codec | None = None
    summary: str = ""
    """For the banner, such as `12 inputs, 3 classes`."""
    notes: tuple[str, ...] = ()
    """All that was skipped, filled in or cut short."""
    vocabulary: Vocabulary | None = None
    objections: tuple[str, ...] = ()
    """Reasons to refuse a run that has not begun. A stored run goes on in spite of them."""
