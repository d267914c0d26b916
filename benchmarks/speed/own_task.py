"""The built-in classification loss as a user would write it, to time what a `Task` costs."""

from typing import Any

from torch import Tensor
from torch.nn.functional import cross_entropy

import evenstep


class Classify(evenstep.Task):
    def loss(self, output: Any, batch: Any) -> Tensor:
        return cross_entropy(output, batch[1])
