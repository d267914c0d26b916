"""`Snapshot`: what a module keeps, so that a trial pass leaves no trace, or shows what it changes."""

import random
import sys
from collections import deque
from collections.abc import Callable, Collection
from copy import copy
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from evenstep.config.user_code import LIBRARY_FOLDERS
from evenstep.parallel.dims import shard_of
from evenstep.torch_private import buffer_table, parameter_table

_TORCHS_OWN = vars(nn.Module()).keys()
_MOST_ITEMS = 1000
"""A longer container is put back, but not searched."""


class Snapshot:
    """The buffers and attributes of modules. As a context, it puts them back at its end."""

    def __init__(
        self, *roots: nn.Module, with_parameters: bool = False, without: Collection[nn.Module] = ()
    ) -> None:
        self._again = partial(Snapshot, *roots, with_parameters=with_parameters, without=without)
        self._values: dict[str, Any] = {}
        self._undo: list[Callable[[], object]] = []
        self._seen: set[int] = set()
        for root in roots:
            for prefix, module in root.named_modules():
                if module not in without and id(module) not in self._seen:
                    self._seen.add(id(module))
                    self._add_module(f"{prefix}." * bool(prefix), module, with_parameters)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def now(self) -> "Snapshot":
        """Returns a new snapshot of the same modules."""
        return self._again()

    def differences(self, other: "Snapshot") -> list[str]:
        """Returns the names of what has another value in `other`."""
        names = dict.fromkeys([*self._values, *other._values])
        return [n for n in names if not _is_equal(self._values.get(n), other._values.get(n))]

    def _add_module(self, prefix: str, module: nn.Module, with_parameters: bool) -> None:
        self._add_table(prefix, vars(module))
        self._add_table(prefix, buffer_table(module))
        for name, parameter in parameter_table(module).items() if with_parameters else ():
            if parameter is not None:  # On the host, since a device may have no room for a copy.
                self._add_tensor(prefix + name, shard_of(parameter).values, "cpu")

    def _add_table(self, prefix: str, table: dict[str, Any]) -> None:
        if own := {key: value for key, value in table.items() if key not in _TORCHS_OWN}:
            for key, value in own.items():
                self._add(prefix + key, value)
        self._undo.append(partial(_put_back_table, table, own))

    def _add(self, name: str, value: Any) -> None:
        if isinstance(value, int | float | str | None):
            self._values[name] = value
            return
        if id(value) in self._seen or isinstance(value, nn.Module | nn.Parameter):
            return
        self._seen.add(id(value))
        if type(value) is Tensor and value.layout is torch.strided and not value.is_meta:
            self._add_tensor(name, value, value.device)
        elif isinstance(value, list | tuple | deque | dict | set):
            self._add_container(name, value)
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            self._values[name] = saved = value.copy()
            self._undo.append(partial(np.copyto, value, saved))
        elif accessors := _state_accessors(value):
            state = accessors[0]()
            self._values[name] = state if isinstance(state, Tensor) else repr(state)
            self._undo.append(partial(accessors[1], state))
        elif _is_users(type(value)) and hasattr(value, "__dict__"):
            self._add_table(f"{name}.", vars(value))

    def _add_tensor(self, name: str, tensor: Tensor, device: torch.device | str) -> None:
        self._values[name] = saved = tensor.detach().to(device, copy=True)
        self._undo.append(partial(_put_back_tensor, tensor, saved))

    def _add_container(self, name: str, container: Any) -> None:
        self._values[name] = len(container)
        if not isinstance(container, tuple):
            self._undo.append(partial(_put_back_items, container, copy(container)))
        if len(container) <= _MOST_ITEMS and not isinstance(container, set):
            for key, item in (
                container.items() if isinstance(container, dict) else enumerate(container)
            ):
                self._add(f"{name}[{key}]", item)


def _put_back_table(table: dict[str, Any], saved: dict[str, Any]) -> None:
    for key in table.keys() - saved.keys() - _TORCHS_OWN:
        del table[key]
    table.update(saved)


def _put_back_tensor(tensor: Tensor, saved: Tensor) -> None:
    # By value, since batch norm's kernel and `.data` write without raising the version.
    if tensor.shape != saved.shape:
        tensor.data = saved.clone()
    elif not _is_equal(tensor.detach().to(saved.device), saved):
        tensor.data.copy_(saved)


def _put_back_items(container: Any, saved: Any) -> None:
    def identities(items: Any) -> list[int]:
        return [*map(id, items.values() if isinstance(items, dict) else items)]

    if identities(container) != identities(saved):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(saved)


def _state_accessors(value: object) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    """Returns the functions that get and set a random generator's state."""
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state, value.set_state
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return partial(getattr, bits, "state"), partial(setattr, bits, "state")
    return (value.getstate, value.setstate) if isinstance(value, random.Random) else None


@cache
def _is_users(kind: type) -> bool:
    """Whether it is a user's class. A library's object may lead anywhere, as a logger does."""
    package = kind.__module__.partition(".")[0]
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    is_library = package in ("evenstep", *sys.stdlib_module_names)
    return kind is SimpleNamespace or not (is_library or LIBRARY_FOLDERS & set(Path(file).parts))


def _is_equal(first: Any, second: Any) -> bool:
    if type(first) is not type(second) or getattr(first, "shape", 0) != getattr(second, "shape", 0):
        return False
    same = (first == second) | ((first != first) & (second != second))
    return bool(same.all() if hasattr(same, "all") else same)
