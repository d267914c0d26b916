from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


def values_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Their gradients; of a sparse one, the stored values. Changing these changes the gradients."""
    values = []
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
            values.append(parameter.grad._values())
        elif parameter.grad is not None:
            values.append(parameter.grad)
    return values


def total_norm(gradients: Sequence[Tensor], order: float) -> float:
    if not gradients:
        return 0.0
    is_half = gradients[0].dtype in (torch.float16, torch.bfloat16)
    norms = torch._foreach_norm(list(gradients), order, dtype=torch.float32 if is_half else None)
    return float(torch.linalg.vector_norm(torch.stack(norms), order))


def clip_factor(norm: float, limit: float | None) -> float:
    """The same as `torch.nn.utils.clip_grad_norm_` applies."""
    return 1.0 if limit is None else min(1.0, limit / (norm + 1e-6))


def multiply(gradients: Sequence[Tensor], factor: float) -> None:
    if gradients and factor != 1:
        torch._foreach_mul_(list(gradients), factor)
