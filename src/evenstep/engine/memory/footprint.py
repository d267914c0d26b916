"""What a training step of the plain model needs, in terms that any layout can divide."""

from dataclasses import astuple, dataclass, field
from typing import Self

from evenstep.config.degrees import Limits
from evenstep.engine.parallel.parts import Parts


@dataclass(frozen=True)
class Load:
    """Bytes of activations, by how they scale. All but `fixed` are for one sample."""

    fixed: float = 0.0
    """Of the size of a weight, such as its 16-bit copy."""
    plain: float = 0.0
    split: float = 0.0
    """Divided by tensor parallel."""
    gathered: float = 0.0
    """Inputs of column layers, which sequence parallel does not divide."""

    def __add__(self, other: Self) -> "Load":
        return Load(
            self.fixed + other.fixed,
            self.plain + other.plain,
            self.split + other.split,
            self.gathered + other.gathered,
        )

    def __sub__(self, other: Self) -> "Load":
        return Load(*(a - b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def per_sample(self) -> float:
        return self.plain + self.split + self.gathered


@dataclass
class Segment:
    """A block, or what comes before the first or after the last one."""

    block: str | None
    input: Load = field(default_factory=Load)
    kept: Load = field(default_factory=Load)
    """For the backward pass."""
    costly: Load = field(default_factory=Load)
    """What selective recomputation keeps."""
    bursts: list[Load] = field(default_factory=list)
    """At its fullest moments, what exists besides all that is kept up to here."""


@dataclass(frozen=True)
class Weight:
    name: str
    count: int
    is_trained: bool
    segments: frozenset[int]
    """Those that use it."""
    is_split: bool
    is_expert: bool
    is_gathered_narrow: bool
    """Whether FSDP gathers it in the type of autocast."""
    unit: str | None
    """With which FSDP gathers it. None is the root."""


@dataclass(frozen=True)
class Footprint:
    weights: list[Weight]
    element_bytes: int
    buffer_bytes: int
    segments: list[Segment]
    flops_per_sample: float
    """Of the matrix products and attention in the forward and backward pass."""
    parts: Parts
    limits: Limits
