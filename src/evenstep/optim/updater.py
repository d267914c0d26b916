"""Steps torch optimizers, and keys their state by name so that it outlives any layout."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from evenstep.errors import UsageError
from evenstep.optim.adam import FusedAdam


@dataclass(frozen=True)
class Group:
    name: str
    parameter_names: list[str]
    live: dict[str, Any]
    """The optimizer's own parameter group."""
    rate_factor: float


class TorchUpdater:
    def __init__(
        self, kind: str, optimizers: list[torch.optim.Optimizer], groups: list[Group]
    ) -> None:
        self._kind, self._optimizers = kind, optimizers
        self._factors = {group.name: group.rate_factor for group in groups}
        self._names = {
            tensor: name
            for group in groups
            for tensor, name in zip(group.live["params"], group.parameter_names, strict=True)
        }
        # Schedule-free optimizers keep one set of weights for updates and another for use.
        self._modal: list[Any] = [
            o for o in optimizers if hasattr(o, "train") and hasattr(o, "eval")
        ]
        self.has_evaluation_weights = bool(self._modal)
        # The kernel's divisor is in fp32, too coarse for fp64, and it would round 16-bit gradients.
        is_single = all(tensor.dtype is torch.float32 for tensor in self._names)
        self.is_fused = is_single and all(isinstance(o, FusedAdam) for o in optimizers)
        for optimizer in self._modal:
            optimizer.train()
        for group in groups:
            group.live["evenstep_name"] = group.name
        self._configured = {group.name: dict(group.live) for group in groups}

    def step(self, lr: float, divisor: Tensor | None = None, skip: Tensor | None = None) -> None:
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * self._factors[group["evenstep_name"]]
            if isinstance(optimizer, FusedAdam):
                optimizer.step(divisor, skip)
            else:
                optimizer.step()

    @contextmanager
    def evaluation_weights(self) -> Iterator[None]:
        # Going to eval mode and back rounds, which would let evaluation change the result.
        exact = {tensor: tensor.detach().clone() for tensor in self._names} if self._modal else {}
        for optimizer in self._modal:
            optimizer.eval()
        try:
            yield
        finally:
            for optimizer in self._modal:
                optimizer.train()
            for tensor, values in exact.items():
                tensor.detach().copy_(values)

    def state(self) -> dict[str, Any]:
        parameters, groups, extras = {}, {}, dict[str, Any]()
        for optimizer in self._optimizers:
            saved, tensors = dict(optimizer.state_dict()), _tensors_of(optimizer)
            for index, state in saved.pop("state").items():
                parameters[self._names[tensors[index]] if type(index) is int else index] = state
            for group in saved.pop("param_groups"):
                groups[group["evenstep_name"]] = self._learnt(group)
            extras |= saved
        dtypes = {name: str(tensor.dtype) for tensor, name in self._names.items()}
        return {
            "kind": self._kind,
            "dtypes": dtypes,
            "parameters": parameters,
            "groups": groups,
            "extras": extras,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        if state["kind"] != self._kind:
            raise UsageError(
                f"init.load: the checkpoint holds the state of {state['kind']}, and this run uses "
                f"{self._kind}. Leave the optimizer out, as in init.load=[model,progress]."
            )
        saved = state["parameters"]
        for optimizer in self._optimizers:
            names = [self._names[tensor] for tensor in _tensors_of(optimizer)]
            whole = optimizer.state_dict() | state["extras"]
            whole["state"] |= {key: saved[key] for key in saved.keys() - state["dtypes"].keys()}
            whole["state"] |= {i: saved[name] for i, name in enumerate(names) if name in saved}
            for group in whole["param_groups"]:
                group.update(state["groups"].get(group["evenstep_name"], {}))
            optimizer.load_state_dict(whole)
            for name, tensor in zip(names, _tensors_of(optimizer), strict=True):
                if name in saved and state["dtypes"][name] == str(tensor.dtype):
                    _undo_casts(optimizer.state[tensor], saved[name], tensor)

    def _learnt(self, group: dict[str, Any]) -> dict[str, Any]:
        """What the optimizer itself has changed in a group. The rest comes from the settings."""
        configured = self._configured[group["evenstep_name"]]
        return {
            key: value
            for key, value in group.items()
            if key not in ("params", "lr")
            and (isinstance(value, Tensor) or key not in configured or configured[key] != value)
        }


def _tensors_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _undo_casts(loaded: dict[str, Any], saved: dict[str, Any], parameter: Tensor) -> None:
    """torch casts all loaded state to the parameter's type, and a file forgets memory formats."""
    for key, value in saved.items():
        if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape:
            loaded[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
        elif isinstance(value, Tensor):
            loaded[key] = value.to(loaded[key].device)
