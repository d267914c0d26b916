"""`Snapshot`: what a module keeps besides its parameters, so that a trial pass leaves no trace."""

from collections import deque
from collections.abc import Iterator
from copy import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from evenstep.torch_private import buffer_table, version_of

_TORCHS_OWN = vars(nn.Module()).keys()


class Snapshot:
    """The buffers and attributes of modules. As a context, it puts them back at its end."""

    def __init__(self, *modules: nn.Module) -> None:
        parts = dict.fromkeys(part for module in modules for part in module.modules())
        tables = [table for part in parts for table in (vars(part), buffer_table(part))]
        self._tables = [(table, _own(table)) for table in tables]
        held = [x for _, values in self._tables for x in _with_items(*values.values())]
        self._tensors = [(x, version_of(x), x.detach().clone()) for x in held if _is_state(x)]
        self._containers = [(x, copy(x)) for x in held if isinstance(x, list | dict | set | deque)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def has_changed(self) -> bool:
        tables = any(not _is_same(_own(table), values) for table, values in self._tables)
        tensors = any(not _is_equal(x, values) for x, _, values in self._tensors)
        return tables or tensors or any(not _is_same(x, items) for x, items in self._containers)

    @torch.no_grad()
    def restore(self) -> None:
        for table, values in self._tables:
            for key in _own(table).keys() - values.keys():
                del table[key]
            table.update(values)
        for tensor, version, values in self._tensors:
            # Batch norm's kernel writes its statistics without raising their version.
            if version_of(tensor) != version or not _is_equal(tensor, values):
                tensor.data.resize_as_(values).copy_(values)
        for container, items in self._containers:
            if not _is_same(container, items):
                container.clear()
                (getattr(container, "extend", None) or container.update)(items)  # type: ignore[union-attr]


def _own(table: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key not in _TORCHS_OWN}


def _with_items(*values: Any) -> Iterator[Any]:
    for value in values:
        yield value
        if isinstance(value, list | tuple | deque | dict):
            yield from value.values() if isinstance(value, dict) else value


def _is_state(value: object) -> bool:
    return type(value) is Tensor and value.layout is torch.strided and not value.is_meta


def _is_equal(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def _is_same(first: Any, second: Any) -> bool:
    """Whether two containers hold the same objects, or equal numbers and strings."""
    if isinstance(first, set):
        return bool(first == second)
    if isinstance(first, dict):
        return first.keys() == second.keys() and _is_same(
            list(first.values()), [second[key] for key in first]
        )
    return len(first) == len(second) and all(
        a is b or (isinstance(a, int | float | str) and type(a) is type(b) and a == b)
        for a, b in zip(first, second, strict=True)
    )
