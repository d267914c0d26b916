"""Data that sits in memory, and is indexed a whole batch at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import TensorDataset

from evenstep.data.digests import Digested


@dataclass
class Arrays:
    inputs: Tensor
    targets: Tensor
    num_classes: int | None = None
    divisor: float | None = None
    """Scales each batch on its way out, so that pixels can stay bytes in memory."""
    digested: Callable[[], Digested] | None = field(default=None, repr=False)
    """Hashes the samples as they were before encoding. By default the tensors are hashed."""

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self._scaled(self.inputs[index]), self.targets[index]

    def take(self, indices: NDArray[np.int64]) -> tuple[Tensor, Tensor]:
        return self._scaled(rows_of(self.inputs, indices)), rows_of(self.targets, indices)

    def _scaled(self, inputs: Tensor) -> Tensor:
        if self.divisor and inputs.is_cuda:
            # Given a number, a GPU multiplies by its reciprocal, and the last bit would differ.
            return inputs / inputs.new_full((), self.divisor, dtype=torch.float32)
        return inputs / self.divisor if self.divisor else inputs


def rows_of(tensor: Tensor, indices: NDArray[np.int64]) -> Tensor:
    chosen = torch.from_numpy(indices)
    if tensor.is_cuda:
        chosen = chosen.pin_memory().to(tensor.device, non_blocking=True)
    # Several times as fast as tensor[chosen], which copies an element at a time.
    return tensor.index_select(0, chosen)


def on_device(dataset: Any, device: torch.device, room: int) -> Any:
    """A copy there, if the data set is only tensors and they take at most `room` bytes."""
    if type(dataset) is Arrays and dataset.inputs.nbytes + dataset.targets.nbytes <= room:
        return replace(
            dataset, inputs=dataset.inputs.to(device), targets=dataset.targets.to(device)
        )
    if type(dataset) is TensorDataset and sum(t.nbytes for t in dataset.tensors) <= room:
        return TensorDataset(*(tensor.to(device) for tensor in dataset.tensors))
    return dataset
