"""A step that the host does not wait for. The device works out the clipping, and skips if need be.

Its numbers travel back behind it, and are read once the next step has been queued.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from evenstep.engine import gradients


def can_run_ahead(device: torch.device) -> bool:
    return device.type == "cuda"


def divisor_and_skip(
    loss: Tensor, weight: Tensor, norm: Tensor, unit: float, limit: float | None
) -> tuple[Tensor, Tensor]:
    """As a fused optimizer takes them. `unit` over `weight` turns the gradients into means."""
    to_mean = unit / weight
    norm = norm * to_mean
    clipping = 1.0 if limit is None else (limit / (norm + gradients.CLIP_EPSILON)).clamp(max=1)
    is_usable = loss.isfinite() & norm.isfinite()  # Without weight, the norm is not.
    return (to_mean * clipping).reciprocal().float(), (~is_usable).float()


def fetch_later(numbers: Tensor) -> Callable[[], list[float]]:
    if not numbers.is_cuda:
        return numbers.tolist
    copy, arrived = numbers.to("cpu", non_blocking=True), torch.cuda.Event()
    arrived.record()

    def fetch() -> list[float]:
        arrived.synchronize()
        return copy.tolist()

    return fetch
