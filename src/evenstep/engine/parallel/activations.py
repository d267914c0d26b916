"""Two ways to keep fewer activations on the device: compute them again, or move them away."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from evenstep import side_outputs
from evenstep.engine.parallel.dtensors import is_dtensor
from evenstep.engine.parallel.parts import Modules, Parts
from evenstep.engine.parallel.selective import Keeping, Reusing
from evenstep.engine.parallel.surgery import wrap_forward


def blocks_or_layers(model: nn.Module, parts: Parts) -> Modules:
    layers = {name: child for name, child in model.named_children() if list(child.parameters())}
    return parts.blocks or layers or {"": model}


def recompute(model: nn.Module, modules: Modules, selective: bool) -> None:
    for config in (getattr(module, "config", None) for module in model.modules()):
        if config is not None and getattr(config, "use_cache", False) is True:
            config.use_cache = False  # A Hugging Face block would add its keys to it twice.
    for module in set(modules.values()):
        wrap_forward(module, partial(_checkpointed, partial(_contexts, module, selective)))


def _checkpointed(
    contexts: Callable[[], Any], forward: Callable[..., Any], /, *inputs: Any, **named: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **named)
    return checkpoint(partial(forward, **named), *inputs, use_reentrant=False, context_fn=contexts)


def _contexts(module: nn.Module, selective: bool) -> tuple[AbstractContextManager[Any], ...]:
    if not selective:
        return nullcontext(), _AsAtFirst(module, nullcontext())
    keeping = Keeping()
    return keeping, _AsAtFirst(module, Reusing(keeping))


class _AsAtFirst:
    """The second pass sees the buffers that the first one saw, and its changes to them are lost.

    Otherwise batch norm would count each batch twice.
    """

    def __init__(self, module: nn.Module, inner: AbstractContextManager[Any]) -> None:
        self._inner, self._counted = inner, side_outputs.counted_samples()
        self._tables = [
            (part._buffers, {name: b.clone() for name, b in part.named_buffers(recurse=False)})
            for part in module.modules()
        ]

    def __enter__(self) -> None:
        self._active = self._rewound()
        self._active.__enter__()

    def __exit__(self, *error: Any) -> bool | None:
        return self._active.__exit__(*error)

    @contextmanager
    def _rewound(self) -> Iterator[None]:
        current = [(table, dict(table)) for table, _ in self._tables]
        for table, earlier in self._tables:
            table.update(earlier)
        try:
            with self._inner, side_outputs.SideOutputs(self._counted):
                yield
        finally:
            for table, buffers in current:
                table.update(buffers)


def offloading() -> AbstractContextManager[Any]:
    """Unlike torch's `save_on_cpu`, this leaves weights alone: they stay on the device anyway."""
    return torch.autograd.graph.saved_tensors_hooks(_to_host, _to_device)


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
    is_weight = isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)
    device = (tensor._local_tensor if is_dtensor(tensor) else tensor).device
    return tensor.detach() if is_weight else tensor.detach().to("cpu", non_blocking=True), device


def _to_device(saved: tuple[Tensor, torch.device]) -> Tensor:
    return saved[0].to(saved[1], non_blocking=True)
