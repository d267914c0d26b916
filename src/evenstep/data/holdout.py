"""Dividing one set of samples into train and val."""

import math
from fractions import Fraction

import numpy as np

from evenstep.data.batches import Indices
from evenstep.errors import UsageError

_MOST_BY_DEFAULT = 10_000


def training_share(holdout: float | None, size: int) -> int:
    """How many of `size` items are left for training."""
    if holdout is None:
        return size - min(-(-size // 10), _MOST_BY_DEFAULT) if size > 1 else size
    held_out = int(holdout) if holdout >= 1 else math.ceil(Fraction(repr(holdout)) * size)
    if held_out >= size:
        raise UsageError(
            f"data.holdout={holdout:g} leaves none of the {size:,} items for training. Lower it."
        )
    return size - held_out


def split_indices(size: int, holdout: float | None, seed: int | None) -> dict[str, Indices]:
    """Each split keeps the order that its samples had."""
    order = np.arange(size) if seed is None else np.random.RandomState(seed).permutation(size)
    kept = training_share(holdout, size)
    return {"train": np.sort(order[:kept]), "val": np.sort(order[kept:])}
