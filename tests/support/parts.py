"""Parts from which models, tasks and collators are put together at random."""

import random
from copy import deepcopy

import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torch.nn.utils.parametrizations import spectral_norm
from torch.nn.utils.rnn import pad_sequence

import evenstep
from evenstep.side_outputs import add_loss
from tests.support.algorithms import info_nce
from tests.support.together import Samples

PREFIX = __name__
WIDTH, CLASSES = 6, 3


# Each layer takes `[batch, length, width]`, and which positions are no padding.


class Layer(nn.Module):
    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner = function, inner
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.calls, self.memory = 0, None

    def forward(self, x, real):
        return x + self.function(self, self.linear(x).tanh(), real)


def pooled(x, real):
    return (x * real[..., None]).sum(1) / real.sum(1, keepdim=True)


def plain(self, x, real):
    return self.inner(x)


def by_channel(self, x, real):
    return self.inner(x.mT).mT


def by_sample(self, x, real):
    return self.inner(pooled(x, real))[:, None]


def attention(self, x, real):
    x = x.transpose(0, 1)
    return self.inner(x, x, x, key_padding_mask=~real, need_weights=False)[0].transpose(0, 1)


def stochastic_depth(self, x, real):
    return x * x.new_empty(len(x), 1, 1).bernoulli_(0.7) if self.training else x


def penalised(self, x, real):
    add_loss(0.1 * pooled(x.square(), real).mean(1))
    return x


def counter(self, x, real):
    self.calls += self.training
    return x / (1 + self.calls)


def carried(self, x, real):
    earlier = 0 if self.memory is None else self.memory
    if self.training:
        self.memory = pooled(x, real).detach().mean(0)
    return x + earlier


def averaged(self, x, real):
    if self.training:
        self.inner.weight.data.lerp_(self.linear.weight.data, 0.5)
    return x @ self.inner.weight.clone()


def with_average():
    layer = Layer(averaged)
    layer.inner = deepcopy(layer.linear).requires_grad_(False)
    return layer


def stashed(self, x, real):
    self.memory = x.detach()
    return x


SEPARATE = {
    "dropout": lambda: Layer(plain, nn.Dropout(0.3)),
    "alpha_dropout": lambda: Layer(plain, nn.AlphaDropout(0.2)),
    "channel_dropout": lambda: Layer(by_channel, nn.Dropout1d(0.3)),
    "attention": lambda: Layer(attention, nn.MultiheadAttention(WIDTH, 2, dropout=0.2)),
    "noise": lambda: Layer(lambda self, x, real: x + 0.1 * torch.randn_like(x)),
    "shared_noise": lambda: Layer(lambda self, x, real: x * torch.rand(WIDTH, dtype=x.dtype)),
    "layer_drop": lambda: Layer(lambda self, x, real: x * (random.random() < 0.7)),
    "stochastic_depth": lambda: Layer(stochastic_depth),
    "recurrent": lambda: Layer(lambda self, x, _: self.inner(x)[0], nn.GRU(6, 6, batch_first=True)),
    "lazy": lambda: Layer(plain, nn.LazyLinear(WIDTH)),
    "penalised": lambda: Layer(penalised),
    "stashed": lambda: Layer(stashed),
}
"""No layout may be refused for these."""
ENTANGLED = {
    "batch_norm": lambda: Layer(by_sample, nn.BatchNorm1d(WIDTH)),
    "batch_norm_of_positions": lambda: Layer(by_channel, nn.BatchNorm1d(WIDTH, momentum=None)),
    "instance_norm": lambda: Layer(by_channel, nn.InstanceNorm1d(WIDTH, track_running_stats=True)),
    "centred": lambda: Layer(lambda self, x, real: x - pooled(x, real).mean(0)),
    "shuffled": lambda: Layer(lambda self, x, real: 0.3 * x[torch.randperm(len(x))]),
    "sees_padding": lambda: Layer(lambda self, x, real: x.mean(1, keepdim=True)),
    "counter": lambda: Layer(counter),
    "carried": lambda: Layer(carried),
    "averaged": with_average,
    "spectral_norm": lambda: Layer(plain, spectral_norm(nn.Linear(WIDTH, WIDTH))),
}


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList((SEPARATE | ENTANGLED)[name]() for name in layers)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        real = (x != 0).any(2)
        for layer in self.layers:
            x = layer(x, real)
        return self.head(pooled(x, real))


# Collators.


def padding(samples):
    x, y = zip(*samples, strict=True)
    return pad_sequence(list(x), batch_first=True), torch.stack(y)


def mixup(samples):
    x, y = padding(samples)
    share, order, y = torch.rand(()), torch.randperm(len(x)), one_hot(y, CLASSES).double()
    return share * x + (1 - share) * x[order], share * y + (1 - share) * y[order]


def masking(samples):
    x, y = padding(samples)
    return x * torch.where(torch.rand(x.shape) < 0.3, 0.1, 1.0), y


def sequences(collate, ragged):
    def split(size):
        lengths = torch.randint(2, 8, (size,)) if ragged else [5] * size
        samples = [(torch.randn(n, WIDTH).double(), torch.randint(CLASSES, ())) for n in lengths]
        return Samples(samples, globals()[collate])

    return {"train": split(32), "val": split(17)}


# Losses and tasks.


def unreduced(output, target):
    return cross_entropy(output, target, reduction="none")


def weighted_mean(output, target):
    return cross_entropy(output, target, torch.tensor([1.0, 4.0, 10.0]))


def contrastive(output, target):
    return info_nce(output, output.roll(1, 1), 2.0, "none")


def noisy(output, target):
    return unreduced(output + 0.1 * torch.randn_like(output), target)


class TwoViews(evenstep.Task):
    def forward(self, model, batch):
        return [model(batch[0] * (1 + 0.1 * torch.randn_like(batch[0]))) for _ in range(2)]

    def loss(self, output, batch):
        return info_nce(*output, 2.0) + cross_entropy(output[0], batch[1])


class MeanInForward(evenstep.Task):
    def forward(self, model, batch):
        return cross_entropy(model(batch[0]), batch[1])


class RunningCentre(evenstep.Task):
    def __init__(self):
        super().__init__()
        self.centre, self.scale = 0, nn.Parameter(torch.ones(()))

    def loss(self, output, batch):
        losses = unreduced(self.scale * (output - self.centre), batch[1])
        if self.training:
            self.centre = (self.centre + output.detach().mean(0)) / 2
        return losses


class TwoUpdates(evenstep.Task):
    def loss(self, output, batch):
        return unreduced(output, batch[1])

    def step(self, step):
        step.backward()
        step.update()
        step.backward(lambda model, batch: 0.1 * model(batch[0]).square(), only="head")
        step.update()


TASKS = (
    *("unreduced", "weighted_mean", "contrastive", "noisy"),
    *("TwoViews", "MeanInForward", "RunningCentre", "TwoUpdates"),
)


# Graphs, with a target for each node.


def graphs():
    def joined(samples):
        nodes, targets = zip(*samples, strict=True)
        owners = torch.arange(len(nodes)).repeat_interleave(torch.tensor([*map(len, nodes)]))
        return {"x": torch.cat(nodes), "owners": owners}, torch.cat(targets)

    sizes = [1 + n % 4 for n in range(12)]
    generator = torch.Generator().manual_seed(0)
    nodes = torch.randn(sum(sizes), WIDTH, dtype=torch.float64, generator=generator).split(sizes)
    return {"train": Samples([(x, x[:, :CLASSES].argmax(1)) for x in nodes], joined)}


class Graph(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, CLASSES)

    def forward(self, x, owners):
        x = super().forward(x)
        sums = x.new_zeros(int(owners.max()) + 1, CLASSES).index_add(0, owners, x)
        add_loss(x.square().mean(1))
        add_loss(sums.abs().mean(1))
        return x + sums[owners]


class Normalised(torch.optim.SGD):
    """Couples the parameters, through the norm of all gradients."""

    def step(self):
        tensors = [p for group in self.param_groups for p in group["params"]]
        nn.utils.clip_grad_norm_(tensors, 0.1)
        super().step()
