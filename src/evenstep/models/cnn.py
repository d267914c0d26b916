from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn.functional import max_pool2d

from evenstep.models.mlp import MLP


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
