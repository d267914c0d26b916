"""What the packages under `training` know of each other."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

from torch import Tensor

IGNORED_TARGET = -100


class Total(NamedTuple):
    """A sum and what it is a sum over. Totals add up across batches and ranks; means do not."""

    sum: Tensor
    """One number, or for evaluation a vector."""
    weight: Tensor | float


class MicroBatch(NamedTuple):
    input: Any
    target: Any
    size: int
    """Samples that count. 0 marks a stand-in, which lets an idle rank join the collectives."""


Region = tuple[slice, ...]


@dataclass(frozen=True)
class Shard:
    """The part of a tensor that one rank holds."""

    values: Tensor
    start: tuple[int, ...]
    shape: tuple[int, ...]
    """Of the whole tensor."""

    @classmethod
    def whole(cls, values: Tensor) -> Self:
        return cls(values, (0,) * values.ndim, tuple(values.shape))

    @property
    def region(self) -> Region:
        pairs = zip(self.start, self.values.shape, strict=True)
        return tuple(slice(start, start + size) for start, size in pairs)

    @property
    def is_whole(self) -> bool:
        return self.values.shape == self.shape


@runtime_checkable
class Stored(Protocol):
    """A tensor of which any region can be read without the rest. `[()]` reads all of it."""

    @property
    def shape(self) -> Sequence[int]: ...

    def __getitem__(self, region: Region, /) -> Tensor: ...


@dataclass(frozen=True)
class Vocabulary:
    size: int
    padding: int
    context: int
    """The most tokens in a sample."""


@dataclass(frozen=True)
class SampleSpec:
    """What models and tasks may know about the data."""

    input_shape: tuple[int, ...] | None
    """None unless the input is one tensor."""
    input_is_tokens: bool
    target_shape: tuple[int, ...] | None
    target_is_integer: bool
    count_classes: Callable[[], int]
    """A function, because it may have to read every target."""
    is_collated: bool = False
    """By a function of the data's own, so that shapes may differ from batch to batch."""
    labels: tuple[str, ...] | None = None
    target_scale: tuple[float, ...] | None = None
    """What each target was divided by."""
    vocabulary: Vocabulary | None = None


class Task(Protocol):
    metric_names: tuple[str, ...] | None
    """None if they are only known once a batch has been measured."""
    takes_parts: bool
    """Whether the loss can be taken on some of the positions, and on logits split by class."""

    def loss(self, output: Any, target: Any) -> Total: ...

    def measure(self, output: Any, target: Any) -> dict[str, Total]:
        """The loss and whatever else `summarize` needs."""

    def summarize(self, means: dict[str, Any]) -> dict[str, float]:
        """Turn the means over a whole split into its metrics."""


class Updater(Protocol):
    """One or more torch optimizers, with their state keyed by parameter name."""

    has_evaluation_weights: bool
    is_fused: bool
    """Whether `step` takes a `divisor` for the gradients, and a flag to `skip` the update."""

    def step(
        self, lr: float, divisor: Tensor | None = None, skip: Tensor | None = None
    ) -> None: ...

    def restart(self) -> None:
        """Starts from the tensors' present values, in case it has copied earlier ones."""

    def evaluation_weights(self) -> AbstractContextManager[None]: ...

    def state(self) -> dict[str, Any]: ...

    def load_state(self, state: dict[str, Any]) -> None: ...


class UpdaterFactory(Protocol):
    @property
    def needs_whole(self) -> Collection[str]:
        """The parameters whose update cannot be made one element at a time."""

    def build(self, tensors: Mapping[str, Tensor]) -> Updater:
        """`tensors` are what this rank updates: parameters, pieces or copies of them, or none."""
