"""Copies to a GPU that neither the host nor the GPU's arithmetic waits for."""

from functools import cache

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """On a stream of its own. The host is a step ahead, so this overlaps the step before."""
    if device.type != "cuda" or not tensor.is_cpu or tensor.layout is not torch.strided:
        return tensor.to(device)
    computing, copying = torch.cuda.current_stream(device), _copying_stream(device)
    with torch.cuda.stream(copying):
        # Contiguous, since pinning cannot write to a tensor that has been expanded.
        source = tensor.contiguous() if 0 in tensor.stride() else tensor
        moved = source.pin_memory().to(device, non_blocking=True)
    computing.wait_stream(copying)
    moved.record_stream(computing)
    return moved


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
