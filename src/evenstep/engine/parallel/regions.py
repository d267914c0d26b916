"""Tells from the autograd graph whether tensor-parallel ranks share a tensor or each have a part.

A gradient in a split region is partial and must be added up. One in a whole region must not.
"""

from typing import Any, Literal, NamedTuple

from torch import Tensor

Kind = Literal["whole", "split"]

_KEY = "evenstep.region"


class Sources(NamedTuple):
    kinds: set[Kind]
    """Of the nearest marked tensors that it was computed from."""
    leaves: set[Tensor]
    """The parameters that were used since those."""


def mark(value: object, kind: Kind) -> None:
    if isinstance(value, Tensor) and value.grad_fn:
        metadata: Any = value.grad_fn.metadata
        metadata[_KEY] = kind


def sources_of(tensor: Tensor) -> Sources:
    found, seen = Sources(set(), set()), set[Any]([None])
    pending: list[Any] = [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if _KEY in node.metadata:
            found.kinds.add(node.metadata[_KEY])
        elif hasattr(node, "variable"):
            found.leaves.add(node.variable)
        else:
            pending += [earlier for earlier, _ in node.next_functions]
    return found
