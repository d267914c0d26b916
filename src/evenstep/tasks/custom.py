"""A user's own loss and metrics."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from evenstep.config import tasks
from evenstep.config.targets import bind, locate
from evenstep.errors import UsageError
from evenstep.protocols import Total
from evenstep.tasks.base import PairTask
from evenstep.torch_private import tree_leaves


class CustomTask(PairTask):
    """The task of a user's loss and metrics, each of which is called with `(output, target)`.

    They return one value for each target, or a pair of a sum and its weight.
    """

    def __init__(self, settings: tasks.CustomTask) -> None:
        super().__init__()
        self._setting = f"task._target_={settings.target}"
        is_class = inspect.isclass(locate("task._target_", settings.target))
        bound = bind("task", settings, supplied=0 if is_class else 2)
        owner = bound() if is_class else bound
        self._loss: Callable[..., Any] = owner if callable(owner) else getattr(owner, "loss", None)  # type: ignore[assignment]
        if not callable(self._loss):
            raise UsageError(f"{self._setting}: give the class a method loss(output, target).")
        if isinstance(owner, nn.Module) and any(p.requires_grad for p in owner.parameters()):
            raise UsageError(
                f"{self._setting} has parameters, which would be neither trained nor saved. "
                "Move them into the model, or freeze them."
            )
        self._module = owner if isinstance(owner, nn.Module) else None
        self._own_metrics = getattr(owner, "metrics", None)
        self._metrics = {
            name: locate(f"task.metrics.{name}", dotted)
            for name, dotted in settings.metrics.items()
        }

    def loss(self, output: Any, batch: Any) -> Total:
        output, target = _widen(output), batch[1]
        if self._module is not None:
            self._prepare_module(self._module, output)
        return _total(self._setting, self._loss(output, target))

    def _prepare_module(self, module: nn.Module, output: Any) -> None:
        module.train(torch.is_grad_enabled())
        leaves = tree_leaves([output, getattr(output, "__dict__", {})])
        floats = (x for x in leaves if isinstance(x, Tensor) and x.is_floating_point())
        if (like := next(floats, None)) is not None:
            module.to(like.device, torch.promote_types(like.dtype, torch.float32))

    def metrics(self, output: Any, batch: Any) -> dict[str, Total]:
        output, target = _widen(output), batch[1]
        values = {name: metric(output, target) for name, metric in self._metrics.items()}
        if self._own_metrics:
            values |= self._own_metrics(output, target)
        if reserved := values.keys() & {"loss", "count"}:
            raise UsageError(f"The metric name {reserved.pop()} is taken. Choose another.")
        return {name: _total(f"The metric {name}", value) for name, value in values.items()}


def _widen(output: Any) -> Any:
    is_half = isinstance(output, Tensor) and output.dtype in (torch.float16, torch.bfloat16)
    return output.float() if is_half else output


def _total(source: str, value: object) -> Total:
    if isinstance(value, Tensor) and value.ndim:
        return Total(value.sum(), value.numel())
    if isinstance(value, tuple) and len(value) == 2:
        total, weight = map(torch.as_tensor, value)
        if total.numel() == weight.numel() == 1:
            return Total(total.reshape(()), weight.detach().reshape(()))
    found = "one number" if isinstance(value, Tensor | float) else type(value).__name__
    raise UsageError(
        f"{source} returned {found}. A mean cannot be combined across micro-batches, so return "
        "one value for each target (for torch's losses, +task.reduction=none), or a pair "
        "(sum, weight)."
    )
