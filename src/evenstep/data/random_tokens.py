"""Made-up token sequences of any size, for planning and timing a model before its data is ready."""

from dataclasses import dataclass

import torch
from torch import Tensor

from evenstep.config.problem import RandomTokens
from evenstep.seeding import derive_seed


@dataclass
class _Sequences:
    split: str
    size: int
    context: int
    num_classes: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(derive_seed(self.split, index))
        # Low ids are frequent, as words are, which leaves a model something to learn.
        exponents = torch.rand(self.context + 1, generator=generator, dtype=torch.float64)
        tokens = ((self.num_classes + 1) ** exponents).long().clamp(max=self.num_classes) - 1
        return tokens[:-1], tokens[1:]


def load(settings: RandomTokens) -> dict[str, _Sequences]:
    sizes = {"train": settings.samples, "val": settings.val_samples}
    return {
        split: _Sequences(split, size, settings.context, settings.vocabulary)
        for split, size in sizes.items()
    }
