"""Steps torch optimizers, and keys their state by name so that it outlives any layout."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from evenstep.errors import UsageError
from evenstep.optim.algorithms import FusedAdam

NAME = "evenstep_name"
"""The key in a group for the name under which its state is saved."""


@dataclass(frozen=True)
class Group:
    """One of an optimizer's parameter groups, with its share of the scheduled rate."""

    name: str
    members: list[str]
    """The names of its parameters."""
    live: dict[str, Any]
    """The optimizer's own parameter group."""
    rate_factor: float


class TorchUpdater:
    """Steps a rank's optimizers at the scheduled rate, and saves and loads their state by name."""

    def __init__(
        self, kind: str, optimizers: list[torch.optim.Optimizer], groups: list[Group]
    ) -> None:
        self._kind, self._optimizers = kind, optimizers
        self._factors = {group.name: group.rate_factor for group in groups}
        self._names = {
            tensor: name
            for group in groups
            for tensor, name in zip(group.live["params"], group.members, strict=False)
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
            group.live[NAME] = group.name
        self._configured = {group.name: dict(group.live) for group in groups}

    def restart(self) -> None:
        """Does nothing, since the built-in optimizers read no weight before their first step."""

    def step(self, lr: float, divisor: Tensor | None = None, skip: Tensor | None = None) -> None:
        """Steps each group at its share of `lr`. Only if it `is_fused` may the rest be given."""
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * self._factors[group[NAME]]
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
            for index, state in tree_map_only(Tensor, _packed, saved.pop("state")).items():
                parameters[self._names[tensors[index]] if type(index) is int else index] = state
            for group in saved.pop("param_groups"):
                groups[group[NAME]] = self._learnt(group)
            extras |= saved
        dtypes = {name: str(tensor.dtype) for tensor, name in self._names.items()}
        return {
            "kind": self._kind,
            "dtypes": dtypes,
            "parameters": parameters,
            "groups": groups,
            "extras": extras,
        }

    def load_state(self, state: dict[str, Any], resumes: bool = False) -> None:
        if state["kind"] != self._kind:
            raise UsageError(
                f"init.load: the checkpoint holds the state of {state['kind']}, and this run uses "
                f"{self._kind}. Leave the optimizer out, as in init.load=[model,progress]."
            )
        saved = tree_map(_unpacked, state["parameters"], is_leaf=_is_packed)
        for optimizer in self._optimizers:
            names = [self._names[tensor] for tensor in _tensors_of(optimizer)]
            whole = optimizer.state_dict() | state["extras"]
            whole["state"] |= {key: saved[key] for key in saved.keys() - state["dtypes"].keys()}
            whole["state"] |= {i: saved[name] for i, name in enumerate(names) if name in saved}
            for group in whole["param_groups"]:
                group.update(state["groups"].get(group[NAME], {}))
            optimizer.load_state_dict(whole)
            for name, tensor in zip(names, _tensors_of(optimizer), strict=True):
                if name in saved and state["dtypes"][name] == str(tensor.dtype):
                    _undo_casts(optimizer.state[tensor], saved[name], tensor)

    def _learnt(self, group: dict[str, Any]) -> dict[str, Any]:
        """Returns what the optimizer has changed in a group. The rest comes from the settings."""
        configured = self._configured[group[NAME]]
        return {
            key: value
            for key, value in group.items()
            if key not in ("params", "lr")
            and (isinstance(value, Tensor) or key not in configured or configured[key] != value)
        }


def _tensors_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _packed(tensor: Tensor) -> Any:
    """Returns a sparse tensor, such as SGD's momentum may be, as dense ones that a file holds."""
    if not tensor.is_sparse:
        return tensor
    return {"sparse": [tensor._indices(), tensor._values(), [*tensor.shape], tensor.is_coalesced()]}


def _is_packed(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("sparse"), list)


def _unpacked(value: Any) -> Any:
    if not _is_packed(value):
        return value
    *parts, is_coalesced = value["sparse"]
    return torch.sparse_coo_tensor(*parts, is_coalesced=is_coalesced, check_invariants=True)


def _undo_casts(loaded: dict[str, Any], saved: dict[str, Any], parameter: Tensor) -> None:
    """Restores the types that torch casts on loading, and the memory formats that files forget."""
    for key, value in saved.items():
        if (
            isinstance(value, Tensor)
            and value.ndim
            and value.shape == parameter.shape
            and not value.is_sparse
        ):
            loaded[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
        elif isinstance(value, Tensor):
            loaded[key] = value.to(loaded[key].device)
