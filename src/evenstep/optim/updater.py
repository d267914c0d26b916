"""Steps torch optimizers, and keys their state by name so that it outlives any layout."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from evenstep.errors import UsageError
from evenstep.optim.algorithms import FusedAdam

Closure = Callable[[], Any]
"""Computes the gradients anew at the parameters' present values, and returns the loss."""

NAME = "evenstep_name"
"""The key in a group for the name under which its state is saved."""
SHARE = "evenstep_share"
"""The key in a group for the factor by which its optimizer or a callback has changed its rate."""


@dataclass(frozen=True)
class Group:
    """One of an optimizer's parameter groups, with its share of the scheduled rate."""

    name: str
    members: list[str]
    """The names of its parameters."""
    live: dict[str, Any]
    """The optimizer's own parameter group, or a stand-in for one that only other ranks have."""
    rate_factor: float


class TorchUpdater:
    """Steps a rank's optimizers at the scheduled rate, and saves and loads their state by name.

    An `lr` that is written between `set_rate` and `step` holds for that update. One that is written
    at any other time is that of the next update, and the group follows the schedule from there.
    """

    def __init__(
        self, kind: str, optimizers: list[torch.optim.Optimizer], groups: list[Group], peak: float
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
            group.live["lr"] = peak * group.rate_factor * group.live.setdefault(SHARE, 1.0)
        self._configured = {group.name: dict(group.live) for group in groups}
        held = {group[NAME] for optimizer in optimizers for group in optimizer.param_groups}
        self._absent = {group.name: group.live for group in groups if group.name not in held}
        self._scheduled = self.rate = peak
        """`rate` is the one that the last update used."""
        self._leader = min(self._factors, key=self._distance_from_peak, default="")
        """The group whose rate is reported."""
        self._left: dict[str, float] = {}
        self._leave_rates()

    @property
    def optimizer(self) -> Any:
        """The torch optimizer, or an `AllGroups` if there is not one that has all groups."""
        is_one = len(self._optimizers) == 1 and not self._absent
        return self._optimizers[0] if is_one else AllGroups(self)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The live groups, which are the same ones in the same order on every rank."""
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        if not self._absent:
            return groups
        by_name = self._absent | {group[NAME]: group for group in groups}
        return [by_name[name] for name in self._factors]

    def restart(self) -> None:
        """Does nothing, since the built-in optimizers read no weight before their first step."""

    def set_rate(self, lr: float) -> None:
        """Gives each group its share of `lr`, for the coming update."""
        self._scheduled = self.rate = lr
        for group in self.param_groups:
            rate = lr * self._factors[group[NAME]]
            if group["lr"] is self._left[group[NAME]]:
                group["lr"] = self._left[group[NAME]] = rate * self._share_of(group)
            elif rate:
                group[SHARE] = _rate_of(group) / rate

    def step(
        self,
        divisor: Tensor | None = None,
        skip: Tensor | None = None,
        closure: Closure | None = None,
    ) -> None:
        """Steps at the groups' rates. Only if it `is_fused` may `divisor` and `skip` be given."""
        self.skip()
        for optimizer in self._optimizers:
            if isinstance(optimizer, FusedAdam):
                optimizer.step(divisor, skip)
            else:
                optimizer.step()

    def skip(self) -> None:
        """Uses up the rates, in place of a `step` that is left out."""
        self._leave_rates()
        factor = self._factors.get(self._leader)
        if factor and (share := self._share_of(self._configured[self._leader])):
            used = self._left[self._leader]
            is_as_scheduled = used == self._scheduled * factor * share
            self.rate = self._scheduled if is_as_scheduled else used / (factor * share)

    def _leave_rates(self) -> None:
        # Each is a new object, so that a write shows even if it is of the same value.
        for group in self.param_groups:
            group["lr"] = self._left[group[NAME]] = _rate_of(group) * 1.0

    def _share_of(self, group: dict[str, Any]) -> float:
        share: float = group[SHARE]
        return share

    def _distance_from_peak(self, name: str) -> tuple[bool, float]:
        share = self._factors[name] * self._configured[name][SHARE]
        return share != 1, -share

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
        parameters, groups, extras = {}, self._plain_changes(), dict[str, Any]()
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
            "rates": self._rates(),
            "extras": extras,
        }

    def load_state(self, state: dict[str, Any], resumes: bool = False) -> None:
        _check_kind(state["kind"], self._kind)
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
        self._load_rates(state)

    def _rates(self) -> dict[str, tuple[float, bool]]:
        """Returns each group's rate, and whether it was written for the next update."""
        groups = self.param_groups
        return {g[NAME]: (_rate_of(g), g["lr"] is not self._left[g[NAME]]) for g in groups}

    def _load_rates(self, state: dict[str, Any]) -> None:
        """Restores the rates, and the groups that only other ranks have."""
        for name, group in self._absent.items():
            group.update(state["groups"].get(name, {}))
        for group in self.param_groups:
            rate, is_written = state.get("rates", {}).get(group[NAME], (_rate_of(group), False))
            self._left[group[NAME]] = left = rate * 1.0
            group["lr"] = rate if is_written else left

    def _plain_changes(self) -> dict[str, dict[str, Any]]:
        return {group[NAME]: self._learnt(plain_options(group)) for group in self.param_groups}

    def _learnt(self, group: dict[str, Any]) -> dict[str, Any]:
        """Returns what has been changed in a group. The rest comes from the settings."""
        configured = self._configured[group[NAME]]
        return {
            key: value
            for key, value in group.items()
            if key not in ("params", "lr")
            and (isinstance(value, Tensor) or key not in configured or configured[key] != value)
        }


class JointUpdater:
    """Steps the updaters of several optimizers as one. The first may call the closure."""

    def __init__(
        self, kind: str, updaters: Mapping[str, TorchUpdater], owned: Mapping[str, Collection[str]]
    ) -> None:
        """`owned` has the names of each updater's parameters, on all ranks."""
        self._kind, self._updaters, self._owned = kind, updaters, owned
        self.has_evaluation_weights = any(u.has_evaluation_weights for u in updaters.values())
        self.is_fused = all(updater.is_fused for updater in updaters.values())
        self.optimizer = AllGroups(self)
        self._leader = min(updaters.values(), key=lambda u: u._distance_from_peak(u._leader))

    @property
    def _optimizers(self) -> list[torch.optim.Optimizer]:
        return [each for updater in self._updaters.values() for each in updater._optimizers]

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for key in self._owned for group in self._updaters[key].param_groups]

    @property
    def rate(self) -> float:
        return self._leader.rate

    def restart(self) -> None:
        for updater in self._updaters.values():
            updater.restart()

    def set_rate(self, lr: float) -> None:
        for updater in self._updaters.values():
            updater.set_rate(lr)

    def step(
        self,
        divisor: Tensor | None = None,
        skip: Tensor | None = None,
        closure: Closure | None = None,
    ) -> None:
        first, *others = self._updaters.values()
        # The others step on the gradients that were there before the closure replaced them.
        tensors = (tensor for updater in others for tensor in updater._names) if closure else ()
        kept = {t: None if t.grad is None else t.grad.detach().clone() for t in tensors}
        first.step(divisor, skip, closure)
        for tensor, gradient in kept.items():
            tensor.grad = gradient
        for updater in others:
            updater.step(divisor, skip)

    def skip(self) -> None:
        for updater in self._updaters.values():
            updater.skip()

    @contextmanager
    def evaluation_weights(self) -> Iterator[None]:
        with ExitStack() as stack:
            for updater in self._updaters.values():
                stack.enter_context(updater.evaluation_weights())
            yield

    def state(self) -> dict[str, Any]:
        states = {key: updater.state() for key, updater in self._updaters.items()}
        by_parameter = {
            part: {name: own for state in states.values() for name, own in state.pop(part).items()}
            for part in ("dtypes", "parameters")
        }
        return {"kind": self._kind, **by_parameter, "optimizers": states}

    def load_state(self, state: dict[str, Any], resumes: bool = False) -> None:
        _check_kind(state["kind"], self._kind)
        for key, updater in self._updaters.items():
            own = {n: saved for n, saved in state["parameters"].items() if n in self._owned[key]}
            by_parameter = {"dtypes": state["dtypes"], "parameters": own}
            updater.load_state(state["optimizers"][key] | by_parameter, resumes)


class AllGroups:
    """Stands for several optimizers, or for one of which this rank has only some groups."""

    def __init__(self, updater: TorchUpdater | JointUpdater) -> None:
        self._updater = updater

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._updater.param_groups

    @property
    def state(self) -> dict[Tensor, Any]:
        states = (getattr(optimizer, "state", {}) for optimizer in self._updater._optimizers)
        return {tensor: own for state in states for tensor, own in state.items()}


def plain_options(group: dict[str, Any]) -> dict[str, Any]:
    """Returns those entries of a group that are numbers, strings, or containers of them."""
    return {key: value for key, value in group.items() if is_plain(value) and key != "params"}


def is_plain(value: Any, *others: type) -> bool:
    return all(isinstance(x, (int, float, str, type(None), *others)) for x in tree_leaves(value))


def _rate_of(group: dict[str, Any]) -> float:
    try:
        return float(group["lr"])
    except (TypeError, ValueError):
        raise UsageError(f'A group\'s "lr" was set to {group["lr"]!r}. Set a number.') from None


def _check_kind(saved: str, kind: str) -> None:
    if saved != kind:
        raise UsageError(
            f"init.load: the checkpoint holds the state of {saved}, and this run uses "
            f"{kind}. Leave the optimizer out, as in init.load=[model,progress]."
        )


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
