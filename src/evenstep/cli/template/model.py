"""Any nn.Module will do. The experiment's `model` section holds its arguments."""

from torch import Tensor, nn


class Net(nn.Module):
    def __init__(self, inputs: int, classes: int, width: int = 64) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(inputs, width),
            nn.GELU(),
            nn.Linear(width, width),
            nn.GELU(),
            nn.Linear(width, classes),
        )

    def forward(self, points: Tensor) -> Tensor:
        logits: Tensor = self.layers(points)
        return logits
