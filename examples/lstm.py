"""An LSTM that carries its state from batch to batch: truncated backpropagation through time.

It must repeat random symbols a few positions later. At the start of a window, the answer lies in
the window before, so only the carried state can give it.
"""

import torch
from torch import nn
from torch.utils.data import TensorDataset

SYMBOLS = 8
START = SYMBOLS


def echoes(streams, window=8, delay=3):
    """Cuts long streams into windows, so that each row of a batch goes on in the next batch."""

    def split(windows):
        inputs = torch.randint(SYMBOLS, (streams, windows * window))
        targets = inputs.roll(delay, dims=1)
        inputs[:, 0], targets[:, : delay + 1] = START, -100
        return TensorDataset(*(torch.cat(rows.split(window, dim=1)) for rows in (inputs, targets)))

    return {"train": split(100), "val": split(20)}


class Lstm(nn.Module):
    def __init__(self, width=64, carry=True):
        super().__init__()
        self.embedding = nn.Embedding(SYMBOLS + 1, 16)
        self.lstm = nn.LSTM(16, width, batch_first=True)
        self.head = nn.Linear(width, SYMBOLS)
        self.carry = carry
        self.state = None  # Each checkpoint holds it, like any attribute.

    def forward(self, symbols):
        goes_on = self.carry and symbols[0, 0] != START
        features, state = self.lstm(self.embedding(symbols), self.state if goes_on else None)
        self.state = tuple(part.detach() for part in state)
        return self.head(features)
