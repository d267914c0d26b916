import math
from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

_ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU, "tanh": nn.Tanh}


class Linear(nn.Linear):
    """A linear map from a sample of any shape to outputs of a given shape."""

    def __init__(self, inputs: int, outputs: Sequence[int], bias: bool = True) -> None:
        super().__init__(inputs, math.prod(outputs), bias)
        self.outputs = tuple(outputs)

    def forward(self, input: Tensor) -> Tensor:
        flat = input.reshape(len(input), -1).to(self.weight.dtype)
        return super().forward(flat).view(-1, *self.outputs)


class MLP(nn.Module):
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
        x = x.reshape(len(x), -1).to(self.head.weight.dtype)
        for layer in self.hidden:
            x = self.dropout(self.activation(layer(x)))
        output: Tensor = self.head(x)
        return output
