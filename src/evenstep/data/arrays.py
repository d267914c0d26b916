"""Data that sits in memory, and is indexed a whole batch at a time."""

from dataclasses import dataclass

from torch import Tensor


@dataclass
class Arrays:
    inputs: Tensor
    targets: Tensor
    num_classes: int | None = None
    divisor: float | None = None
    """Scales each batch on its way out, so that pixels can stay bytes in memory."""

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int | Tensor) -> tuple[Tensor, Tensor]:
        inputs = self.inputs[index]
        return inputs / self.divisor if self.divisor else inputs, self.targets[index]
