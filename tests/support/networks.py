"""Users' models for the tests of layouts. They all take `toys.sequences`."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from evenstep.side_outputs import add_loss, add_metric
from tests.support.toys import VOCABULARY

PREFIX = "tests.support.networks"
WIDTH = 8

PLAN = (
    "parallel.plan.before=[embedding] parallel.plan.blocks=[layers.*] parallel.plan.after=[head] "
    "parallel.plan.columns=[layers.*.up] parallel.plan.rows=[layers.*.down] "
    "parallel.plan.attention=[layers.*.mix]"
)


class Mix(nn.Module):
    def forward(self, query, key, value):
        return scaled_dot_product_attention(query, key, value)


class Layer(nn.Module):
    def __init__(self, dropout, batch_norm, penalty):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH) if batch_norm else nn.Identity()
        self.up, self.mix, self.down = nn.Linear(WIDTH, 8), Mix(), nn.Linear(8, WIDTH)
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.dropout, self.penalty = nn.Dropout(dropout), penalty

    def forward(self, x):
        if self.penalty:
            add_loss(self.penalty * x.square().mean((1, 2)))
            add_metric("size", x.abs().mean((1, 2)))
        heads = self.up(self.norm(x.mT).mT).unflatten(-1, (-1, 2)).transpose(1, 2)
        mixed = self.mix(heads, heads, heads).transpose(1, 2).flatten(2)
        return x + self.gain * self.dropout(self.down(mixed.tanh()))


class Stack(nn.Module):
    """It has a scalar parameter, and no plan of its own."""

    def __init__(self, dropout=0.0, batch_norm=False, penalty=0.0, scale=None, sparse=False):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH, sparse=sparse)
        self.layers = nn.ModuleList(Layer(dropout, batch_norm, penalty) for _ in range(2))
        self.head, self.scale = nn.Linear(WIDTH, VOCABULARY), scale

    def forward(self, tokens):
        x = self.embedding(tokens)
        x = x * self.scale if self.scale else x
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


class Branching(nn.Module):
    """One layer is never used, and one only by some micro-batches. ReLU works in place."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.Sequential(
            nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True), nn.Linear(WIDTH, VOCABULARY)
        )
        self.rare, self.never = nn.Linear(WIDTH, WIDTH), nn.Linear(2, 2)

    def forward(self, tokens):
        x, is_rare = self.embedding(tokens), tokens[:, :1, None] == 3
        if is_rare.any():
            x = x + is_rare * self.rare(x)
        return self.layers(x)


class Intricate(Stack):
    """Blocks that share a weight, a norm on split features, and losses inside and outside them."""

    def __init__(self):
        super().__init__()
        self.layers[1].up.weight = self.layers[0].up.weight
        for layer in self.layers:
            layer.mix = Normed()
        self.head = nn.Sequential(nn.ReLU(inplace=True), Penalty(), self.head)


class Normed(Mix):
    def __init__(self):
        super().__init__()
        self.norm, self.penalty = nn.RMSNorm(2), Penalty()

    def forward(self, query, key, value):
        return super().forward(self.norm(query), key, self.penalty(value))


class Penalty(nn.Module):
    def forward(self, x):
        add_loss(0.1 * x.square().flatten(1).mean(1))
        return x


class Clamping(Stack):
    def forward(self, tokens):
        with torch.no_grad():
            self.head.weight.clamp_(-0.1, 0.1)
        return super().forward(tokens)


def partly_exact():
    model = Stack()
    model.layers[0].forward = torch.autocast("cpu", enabled=False)(model.layers[0].forward)
    return model


def smoothed_loss(output, target):
    total = cross_entropy(output.mT, target, reduction="sum", label_smoothing=0.1)
    return total, (target != -100).sum()
