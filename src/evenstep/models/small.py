"""The small built-in networks: a linear model, an MLP and a CNN."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d

_ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU, "tanh": nn.Tanh}


class Linear(nn.Linear):
    """A linear map from a sample of any shape to outputs of a given shape."""

    def __init__(self, inputs: int, outputs: Sequence[int], bias: bool = True) -> None:
        super().__init__(inputs, math.prod(outputs), bias)
        self.outputs = tuple(outputs)

    def forward(self, input: Tensor) -> Tensor:
        output = super().forward(_flat(input, self.weight.dtype))
        return output if len(self.outputs) == 1 else output.view(-1, *self.outputs)


class MLP(nn.Module):
    """A multilayer perceptron on flattened samples."""

    def __init__(
        self,
        inputs: int,
        outputs: Sequence[int],
        hidden: Sequence[int] = (128,),
        activation: str = "relu",
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        widths = [inputs, *hidden]
        self.hidden = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.activation = _ACTIVATIONS[activation]()
        self.dropout = nn.Dropout(dropout)
        self.head = Linear(widths[-1], outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = _flat(x, self.head.weight.dtype)
        for layer in self.hidden:
            x = self.activation(layer(x))
            x = self.dropout(x) if self.dropout.p else x
        output: Tensor = self.head(x)
        return output


def _flat(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Flattens and casts only if needed, as even an idle view adds to the backward pass."""
    x = x if x.ndim == 2 else x.reshape(len(x), -1)
    return x if x.dtype is dtype else x.to(dtype)


class CNN(nn.Module):
    """Convolutions with pooling, and then dense layers."""

    def __init__(
        self,
        image: tuple[int, int, int],
        outputs: Sequence[int],
        channels: Sequence[int] = (32, 64),
        hidden: Sequence[int] = (128,),
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.image = image
        depths = [image[0], *channels]
        self.convolutions = nn.ModuleList(
            nn.Conv2d(*pair, kernel_size=3, padding=1) for pair in pairwise(depths)
        )
        height, width = (side >> len(channels) for side in image[1:])
        self.dropout = nn.Dropout(dropout)
        self.dense = MLP(depths[-1] * height * width, outputs, hidden, dropout=dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x.reshape(-1, *self.image).to(self.dense.head.weight.dtype)
        for convolution in self.convolutions:
            x = max_pool2d(convolution(x), 2).relu()
        output: Tensor = self.dense(self.dropout(x))
        return output
