"""Changes to a model that leave the names of its parameters as they are."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from evenstep.parallel.dims import shard_of
from evenstep.torch_private import COMPILED_CHILD, parameter_table


def bare_name(name: str) -> str:
    """Returns a name without the wrapper that `torch.compile` puts around a module."""
    return name.replace(f"{COMPILED_CHILD}.", "")


def state_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Returns a module's `state_dict`, but for other extra state and what is still lazy."""
    state = module.state_dict().items()
    return {n: t for n, t in state if isinstance(t, Tensor) and not nn.parameter.is_lazy(t)}


def state_shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    return {bare_name(name): tuple(t.shape) for name, t in state_tensors(module).items()}


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Makes the module call `wrapper` with its former `forward`, and then the arguments."""
    module.forward = partial(wrapper, module.forward)


class WriteDetector:
    """Finds a parameter that a forward pass writes into, also through `.data`.

    That takes a look at the values, so it watches only passes 1, 2, 4, 8 and so on.
    """

    def __init__(self) -> None:
        self._passes, self._sums = 0, list[tuple[str, Tensor, str]]()

    def begin(self, parameters: Iterable[tuple[str, Tensor]]) -> None:
        self._passes += 1
        watched = parameters if self._passes.bit_count() == 1 else ()
        self._sums = [(name, parameter, _checksum(parameter)) for name, parameter in watched]

    def written(self) -> str | None:
        """Returns the name of one that has changed since `begin`."""
        sums, self._sums = self._sums, []
        return next((name for name, tensor, before in sums if _checksum(tensor) != before), None)


def _checksum(tensor: Tensor) -> str:
    exact = torch.promote_types(tensor.dtype, torch.float32)
    return repr(shard_of(tensor).values.sum(dtype=exact).item())  # As text, NaN equals itself.


def first_names(model: nn.Module) -> dict[str, str]:
    """Maps each name of a parameter to the first of its names. They differ for tied weights."""
    firsts = {parameter: name for name, parameter in model.named_parameters()}
    return {name: firsts[p] for name, p in model.named_parameters(remove_duplicate=False)}


def tie_again(model: nn.Module, firsts: Mapping[str, str]) -> None:
    """Restores tied weights, which torch unties by replacing parameters one name at a time."""
    kept: dict[str, nn.Parameter] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if (first := kept.setdefault(firsts[name], parameter)) is not parameter:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, first)


def keep_attributes(model: nn.Module) -> None:
    """Gives the parameters that a layout swaps in the attributes of the model's own.

    muP's output layer reads them in its forward pass.
    """

    def restore(kept: list[tuple[nn.Module, str, dict[str, Any]]], *_: object) -> None:
        for owner, name, attributes in kept:
            if (parameter := parameter_table(owner).get(name)) is not None:
                vars(parameter).update(attributes | vars(parameter))

    for module in model.modules():
        kept = [
            (owner, name, public)
            for owner in module.modules()
            for name, parameter in owner.named_parameters(recurse=False)
            if (public := {k: v for k, v in vars(parameter).items() if not k.startswith("_")})
        ]
        if kept:
            module.register_forward_pre_hook(partial(restore, kept))
