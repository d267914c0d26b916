"""Models, losses and callbacks that keep state outside their parameters, and lazy ones."""

import itertools
import random
from collections import Counter, deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import evenstep


def points():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(48, 4, generator=generator)
    pairs = inputs, inputs.sum(1, keepdim=True).tanh()
    splits = {"train": slice(32), "val": slice(32, 40), "test": slice(40, 48)}
    return {name: TensorDataset(*(t[part] for t in pairs)) for name, part in splits.items()}


@dataclass(slots=True)
class Meter:
    total: float = 0.0
    count: int = 0

    def add(self, value):
        self.total, self.count = self.total + value, self.count + 1
        return self.total / self.count


class Replay:
    def __init__(self):
        self.rows, self.place = np.zeros((3, 8), np.float32), 0
        self.generator = np.random.default_rng(0)

    def swap(self, row):
        self.rows[self.place % 3], self.place = row.numpy(), self.place + 1
        return torch.tensor(self.rows[self.generator.integers(3)])


class Versioned(nn.Module):
    """Its extra state is all that it has."""

    def __init__(self):
        super().__init__()
        self.numbers, self.last = itertools.count(1), 0

    def forward(self):
        self.last = next(self.numbers)
        return self.last

    def get_extra_state(self):
        return {"last": self.last, "kinds": {"a", "b"}}

    def set_extra_state(self, state):
        self.last, self.numbers = state["last"], itertools.count(state["last"] + 1)


class Hoarder(nn.Module):
    """Its output depends on state of every kind."""

    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTM(4, 8), nn.Linear(8, 1)
        self.hidden, self.calls, self.recent, self.seen = None, 0, deque(maxlen=2), Counter()
        self.meter, self.replay, self.versioned = Meter(), Replay(), Versioned()
        self.torchs, self.pythons = torch.Generator().manual_seed(0), random.Random(0)
        self.nested = SimpleNamespace(lists={"means": [torch.zeros(())]})
        self.register_buffer("drift", torch.zeros(8), persistent=False)
        self.register_buffer("bank", torch.zeros(1, 8))
        self.register_buffer("centre", None)
        self.table = torch.randn(100, 100)
        self.row, self.outputs = self.table[3], {}
        self.head.register_forward_hook(lambda layer, _, out: self.outputs.update({layer: out}))

    def forward(self, inputs):
        features, hidden = self.cell(inputs[None], self.hidden)
        self.hidden, features = tuple(part.detach() for part in hidden), features[0]
        self.features, self.posterior = features, torch.distributions.Normal(features, 1.0)
        self.squash = nn.Tanh()
        mean = features.detach().mean(0)
        self.calls += 1
        self.seen[self.calls % 3] += 1
        self.recent.append(mean)
        self.nested.lists["means"].append(mean.sum())
        self.drift += mean
        self.bank = torch.cat([self.bank, mean[None]])
        self.centre = mean if self.centre is None else (self.centre + mean) / 2
        terms = [
            *(1 / self.calls, self.seen[0], self.recent[0], sum(self.nested.lists["means"])),
            *(self.drift, self.bank.mean(0), self.centre, self.row[:8], self.versioned()),
            *(self.meter.add(float(mean[0])), self.replay.swap(mean), self.pythons.random()),
            torch.rand(8, generator=self.torchs),
        ]
        return self.head(self.squash(features + 0.05 * sum(terms)))


class Normalised:
    """A loss that is no module."""

    def __init__(self):
        self.scale = 1.0

    def __call__(self, output, target):
        losses = (output - target).square()
        self.scale = 0.9 * self.scale + 0.1 * float(losses.detach().mean())
        return losses.mean() / self.scale


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", None)

    def forward(self, output, target):
        mean = output.detach().mean()
        self.centre = mean if self.centre is None else (self.centre + mean) / 2
        return (output - 0.1 * self.centre - target).square().mean()


class Plain(nn.Module):
    def __init__(self, fault=None, at=0):
        super().__init__()
        self.body, self.dropout, self.head = nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1)
        self.temperature, self.projection = 1.0, torch.randn(4, 4)
        self.fault, self.at, self.activation = fault, at, torch.tanh

    def forward(self, inputs):
        if self.fault and self.training:
            at = self.at = self.at - 1
            if at < 0 and self.fault == "iterator":
                self.body.stream = iter(range(3))
            elif at < 0 and self.fault == "function":
                self.activation = torch.relu
            elif at < 0:
                self.late = nn.Linear(1, 1)
        hidden = self.activation(self.body(inputs @ self.projection.to(inputs)))
        return self.head(self.dropout(hidden)) * self.temperature


class Annealing(evenstep.Callback):
    """Sets the model up at each start as it is at step 0, and steers it later."""

    def on_start(self, run):
        run.model.body.requires_grad_(False)
        run.model.dropout.eval()

    def after_step(self, run):
        if run.step == 2:
            run.model.body.requires_grad_(True)
        if run.step > 2:
            run.model.temperature *= 2


class Lazy(nn.Module):
    def __init__(self, unused=False):
        super().__init__()
        layers = nn.LazyLinear(8), nn.Linear(8, 8), nn.Tanh(), nn.LazyLinear(1)
        self.layers, self.spare = nn.Sequential(*layers), nn.LazyLinear(1) if unused else None

    def forward(self, inputs):
        return self.layers(inputs)


class Projecting(evenstep.Task):
    def __init__(self):
        super().__init__()
        self.projection = nn.LazyLinear(1)

    def loss(self, output, batch):
        return (self.projection(output) - batch[1]).square()
