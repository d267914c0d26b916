"""One data set in each structure that a sample can have, with a model and tasks for them."""

import os
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset, Subset, TensorDataset

import evenstep

PREFIX = "tests.support.structures"


class Named(NamedTuple):
    x: Tensor
    y: Tensor
    z: Tensor


@dataclass
class Record:
    x: Tensor


def collate_records(records):
    return Record(torch.stack([record.x for record in records]))


class Records(list):
    collate_fn = staticmethod(collate_records)


class RecordStream(IterableDataset):
    collate_fn = staticmethod(collate_records)

    def __init__(self, points):
        self.points = points

    def __iter__(self):
        return (
            Record(x + float(os.environ.get("DRIFT", 0)) * (n == 17))
            for n, x in enumerate(self.points)
        )


def points():
    return torch.randn(40, 3, generator=torch.Generator().manual_seed(0))


def load(kind, val=(30, 40)):
    x = points()
    if kind == "stream":
        return {"train": RecordStream(x[:30]), "val": RecordStream(x[slice(*val)])}
    whole = {
        "tensor": lambda: x,
        "single": lambda: TensorDataset(x),
        "triple": lambda: TensorDataset(x, -x, x.sum(1)),
        "named": lambda: [Named(row, row, row) for row in x],
        "dict": lambda: [{"x": row, "note": "text"} for row in x],
        "record": lambda: Records(map(Record, x)),
    }[kind]()
    return {"train": Subset(whole, range(30)), "val": Subset(whole, range(*val))}


class Autoencoder(nn.Module):
    def __init__(self, num_inputs):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(num_inputs, 2), nn.Linear(2, num_inputs)

    def forward(self, x):
        code = self.encoder(x.flatten(1).to(self.encoder.weight.dtype))
        return {"copy": self.decoder(code.tanh()), "code": code}


class Reconstruct(evenstep.Task):
    def forward(self, model, batch):
        x = batch["x"] if isinstance(batch, dict) else getattr(batch, "x", batch)
        x = x[0] if isinstance(x, tuple) else x
        return (model(x)["copy"] - x.flatten(1)).square().mean(1)


def token_dicts(shifted):
    """Samples as transformers takes them, whose model shifts the labels, or else pairs."""
    import datasets

    ids = torch.randint(20, (12, 6), generator=torch.Generator().manual_seed(0))
    if shifted:
        return dict.fromkeys(("train", "val"), TensorDataset(ids[:, :-1], ids[:, 1:]))
    columns = {"input_ids": ids.tolist(), "labels": ids.tolist()}
    return dict.fromkeys(("train", "val"), datasets.Dataset.from_dict(columns).with_format("torch"))


class OwnLoss(evenstep.Task):
    """Trains on the loss that the model computes."""
