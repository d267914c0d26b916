"""Which samples each step sees. A function of the seed and the position, and of nothing else."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from evenstep.config.plan import Plan
from evenstep.data.batches import Indices
from evenstep.seeding import derive_seed


@dataclass(frozen=True)
class Cursor:
    """A position in the training data."""

    epoch: int = 0
    offset: int = 0


@dataclass(frozen=True)
class GlobalBatch:
    indices: Indices
    seed: int
    """Seeds the augmentation of this epoch's samples."""
    end: Cursor


def global_batches(plan: Plan, start: Cursor, seed: int, shuffle: bool) -> Iterator[GlobalBatch]:
    """Without end."""
    size, used, batch = plan.data.train, plan.epoch.samples, plan.epoch.batch
    epoch, first = start.epoch, start.offset
    while True:
        if shuffle:
            # RandomState, because NumPy promises never to change its stream.
            order = np.random.RandomState(derive_seed(seed, "order", epoch)).permutation(size)
        else:
            order = np.arange(size)
        sample_seed = derive_seed(seed, "samples", epoch)
        for offset in range(first, used, batch):
            stop = min(offset + batch, used)
            end = Cursor(epoch, stop) if stop < used else Cursor(epoch + 1, 0)
            yield GlobalBatch(order[offset:stop], sample_seed, end)
        epoch, first = epoch + 1, 0
