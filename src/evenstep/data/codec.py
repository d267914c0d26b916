"""What a run remembers of its data, so that new inputs are encoded as the training data was."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

from evenstep.data.batches import Indexed
from evenstep.protocols import Vocabulary

# The names behind the numbers that a model sees and predicts.


class Meaning(NamedTuple):
    """What one place in a tensor stands for: a class, a token, a category or a column."""

    name: str
    qualifier: object = None
    """Whatever else has to agree for two places to mean the same, such as a column's scale."""


def following_labels(
    own: tuple[str, ...], earlier: tuple[str, ...] | None, extends: bool
) -> tuple[str, ...]:
    """Returns an earlier run's classes if they are the same, or if it `extends`, cover `own`."""
    if earlier and (set(own) <= set(earlier) if extends else set(own) == set(earlier)):
        return earlier
    return own


# What a run remembers of its data, so that new inputs are treated as the training data was.


@dataclass(frozen=True)
class LoadOptions:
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
