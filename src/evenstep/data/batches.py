"""From indices to one micro-batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate

from evenstep.data.arrays import Arrays, rows_of
from evenstep.errors import UsageError
from evenstep.seeding import derive_seed, seed_host

Indices = NDArray[np.int64]


@runtime_checkable
class Indexed(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


class Settled:
    """A data set that draws nothing at random, so that its samples need no seeds."""


@dataclass
class Samples(Settled):
    """Samples that have been read already."""

    samples: list[Any]
    collate_fn: Callable[[list[Any]], Any] | None = None

    @classmethod
    def of(cls, source: object, samples: list[Any]) -> Self:
        return cls(samples, own_attribute(source, "collate_fn"))

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Any:
        return self.samples[index]


def is_in_memory(dataset: Indexed) -> bool:
    # Not isinstance: a subclass may augment each sample in its __getitem__.
    if type(dataset) is Subset:
        return not own_attribute(dataset, "collate_fn") and is_in_memory(dataset.dataset)  # type: ignore[arg-type]
    return type(dataset) in (Arrays, TensorDataset)


def own_attribute(dataset: object, name: str) -> Any:
    """Also of the data set behind a `random_split` or a concatenation. None if there is none."""
    if (found := getattr(dataset, name, None)) is not None:
        return found
    if isinstance(dataset, Subset):
        return own_attribute(dataset.dataset, name)
    return own_attribute(dataset.datasets[0], name) if isinstance(dataset, ConcatDataset) else None


def load_sample(dataset: Indexed, index: int, seed: int) -> Any:
    """A sample's augmentation depends on its seed and index, not on the process that loads it."""
    seed_host(derive_seed(seed, index))
    return dataset[index]


def load_batch(dataset: Indexed, indices: Indices, seed: int) -> tuple[Any, Any]:
    if is_in_memory(dataset):
        return _pair(_take(dataset, indices))
    if isinstance(dataset, Settled):
        return collate(dataset, [dataset[index] for index in indices.tolist()])
    return collate(dataset, [load_sample(dataset, index, seed) for index in indices.tolist()])


def _take(dataset: Any, indices: Indices) -> object:
    if isinstance(dataset, Subset):
        chosen = np.array([dataset.indices[i] for i in indices.tolist()], dtype=np.int64)
        chosen[chosen < 0] += len(dataset.dataset)  # type: ignore[arg-type]
        return _take(dataset.dataset, chosen)
    if isinstance(dataset, Arrays):
        return dataset.take(indices)
    return [rows_of(tensor, indices) for tensor in dataset.tensors]


def collate(dataset: object, samples: list[Any]) -> tuple[Any, Any]:
    if own_collate := own_attribute(dataset, "collate_fn"):
        return _pair(own_collate(samples))
    try:
        return _pair(default_collate(samples))
    except (RuntimeError, TypeError) as error:
        raise UsageError(
            f"data: the samples cannot be stacked into a batch ({error}). Return tensors of one "
            "shape, padding targets with -100, or give the data set a collate_fn(samples) method."
        ) from None


def _pair(batch: object) -> tuple[Any, Any]:
    if not isinstance(batch, Sequence) or len(batch) != 2:
        found = f"{len(batch)} values" if isinstance(batch, Sequence) else type(batch).__name__
        raise UsageError(
            f"data: a sample must be a pair (input, target), and this data gives {found}. "
            "Several inputs go into a dict, which the model receives as keyword arguments."
        )
    return batch[0], batch[1]
