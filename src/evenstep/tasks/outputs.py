from collections.abc import Mapping

import torch
from torch import Tensor

from evenstep.errors import UsageError


def prediction_in(output: object) -> Tensor:
    """The model's prediction, in at least fp32, since a sum over a batch overflows in fp16."""
    found = output
    if not isinstance(output, Tensor):
        found = (
            output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
        )
    if not isinstance(found, Tensor):
        raise UsageError(
            f"The model returned {type(output).__name__}. Return one tensor, or something with "
            "`logits`, or bring a loss of your own with task=custom."
        )
    return found if found.dtype in (torch.float32, torch.float64) else found.float()
