from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from evenstep.engine.parallel.sums import local_gradient

CLIP_EPSILON = 1e-6
"""As in `torch.nn.utils.clip_grad_norm_`."""


def values_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Their gradients; of a sparse one, the stored values. Changing these changes the gradients."""
    values = []
    for parameter in parameters:
        gradient = local_gradient(parameter)
        if gradient is not None and gradient.is_sparse:
            parameter.grad = gradient.coalesce()
            gradient = parameter.grad._values()
        if gradient is not None and gradient.numel():
            values.append(gradient)
    return values


def total_norm(parameters: Iterable[Tensor], order: float) -> Tensor | float:
    """Of their gradients."""
    if not (gradients := values_of(parameters)):
        return 0.0
    is_half = gradients[0].dtype in (torch.float16, torch.bfloat16)
    norms = torch._foreach_norm(gradients, order, dtype=torch.float32 if is_half else None)
    # Offloaded parameters leave some gradients on the host and some on the device.
    if len({norm.is_cpu for norm in norms}) > 1:
        norms = tuple(norm.cpu() for norm in norms)
    total: Tensor = torch.linalg.vector_norm(torch.stack(norms), order)
    return total


def norm_of(norms: Sequence[float], order: float) -> float:
    if len(norms) == 1:
        return norms[0]
    return float(torch.linalg.vector_norm(torch.tensor(norms, dtype=torch.float64), order))


def clip_factor(norm: float, limit: float | None) -> float:
    return 1.0 if limit is None else min(1.0, limit / (norm + CLIP_EPSILON))


def multiply(parameters: Iterable[Tensor], factor: float) -> None:
    if factor != 1 and (gradients := values_of(parameters)):
        torch._foreach_mul_(gradients, factor)
