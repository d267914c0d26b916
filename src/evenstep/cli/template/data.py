"""Any data sets of (input, target) will do. Evenstep shuffles, batches and shards them."""

import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset, random_split


def load(size: int, classes: int, noise: float) -> dict[str, Dataset[tuple[Tensor, ...]]]:
    """Points on a spiral, with an arm for each class.

    Evenstep calls this with fixed seeds, so every run gets the same points and the same split.
    """
    labels, radii = torch.randint(classes, (size,)), 0.2 + 2 * torch.rand(size)
    angles = 2 * torch.pi * labels / classes + 3 * radii + noise * torch.randn(size)
    points = radii[:, None] * torch.stack([angles.cos(), angles.sin()], dim=1)
    train, val = random_split(TensorDataset(points, labels), [0.8, 0.2])
    return {"train": train, "val": val}
