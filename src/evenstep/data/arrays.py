"""Data that sits in memory, and is indexed a whole batch at a time."""

import math
from dataclasses import dataclass
from fractions import Fraction

from torch import Tensor

from evenstep.errors import UsageError


@dataclass
class Arrays:
    inputs: Tensor
    targets: Tensor
    num_classes: int
    divisor: float | None = None
    """Scales each batch on its way out, so that pixels can stay bytes in memory."""

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int | Tensor) -> tuple[Tensor, Tensor]:
        inputs = self.inputs[index]
        return inputs / self.divisor if self.divisor else inputs, self.targets[index]


def training_share(holdout: float, size: int) -> int:
    """How many of `size` items are left for training."""
    held_out = int(holdout) if holdout >= 1 else math.ceil(Fraction(repr(holdout)) * size)
    if held_out >= size:
        raise UsageError(
            f"data.holdout={holdout:g} leaves none of the {size:,} items for training. Lower it."
        )
    return size - held_out
