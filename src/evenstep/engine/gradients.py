from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from evenstep.engine.parallel.sums import local_gradient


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


def total_norm(gradients: Sequence[Tensor], order: float) -> float:
    if not gradients:
        return 0.0
    is_half = gradients[0].dtype in (torch.float16, torch.bfloat16)
    norms = torch._foreach_norm(list(gradients), order, dtype=torch.float32 if is_half else None)
    # Offloaded parameters leave some gradients on the host and some on the device.
    together = torch.stack([norm.to(norms[0].device) for norm in norms])
    return float(torch.linalg.vector_norm(together, order))


def clip_factor(norm: float, limit: float | None) -> float:
    """The same as `torch.nn.utils.clip_grad_norm_` applies."""
    return 1.0 if limit is None else min(1.0, limit / (norm + 1e-6))


def multiply(gradients: Sequence[Tensor], factor: float) -> None:
    if gradients and factor != 1:
        torch._foreach_mul_(list(gradients), factor)
