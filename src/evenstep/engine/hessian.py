"""Gives gradients a graph, for optimizers such as Sophia that differentiate them again."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

Product = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor | None]]
"""Returns the Hessian of the global batch's loss times a vector, by the parameters' names."""


def attach_graph(tensors: Mapping[str, Tensor], product: Product) -> None:
    """Makes going backward from the tensors' `.grad` call `product`.

    The true graph would have to hold every micro-batch of every rank. This one holds nothing, and
    costs only in the steps where the optimizer uses it.
    """
    named = {name: tensor for name, tensor in tensors.items() if tensor.grad is not None}
    gradients = _Gradients.apply(product, list(named), *named.values())  # type: ignore[no-untyped-call]
    for tensor, gradient in zip(named.values(), gradients, strict=True):
        tensor.grad = gradient


def along(vector: Mapping[str, Tensor], module: torch.nn.Module, loss: Tensor) -> Tensor:
    """Returns the loss's derivative along `vector`, whose gradient is the Hessian times that."""
    parameters = [module.get_parameter(name) for name in vector]
    gradients = torch.autograd.grad(loss, parameters, create_graph=True, allow_unused=True)
    pairs = zip(gradients, vector.values(), strict=True)
    return sum(((g * v.to(g.device)).sum() for g, v in pairs if g is not None), 0 * loss)


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, product: Product, names: list[str], *tensors: Any) -> Any:
        context.product, context.names = product, names
        return tuple(tensor.grad.clone() for tensor in tensors)

    @staticmethod
    def backward(context: Any, *vector: Tensor) -> Any:
        with torch.enable_grad():
            found = context.product(dict(zip(context.names, vector, strict=True)))
        products = (found[name] for name in context.names)
        pairs = zip(products, vector, strict=True)
        return None, None, *(torch.zeros_like(v) if p is None else p for p, v in pairs)
