import torch
from torch import nn
from torch.utils.data import TensorDataset


class Dropped(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 6), nn.Tanh(), nn.Dropout(0.5), nn.Linear(6, 2))


class Normed(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2))


def load():
    def points(count):
        inputs = torch.randint(-50, 50, (count, 2)) / 32
        return TensorDataset(inputs, (inputs.sum(1) > 0).long())

    return {"train": points(40), "val": points(10)}
