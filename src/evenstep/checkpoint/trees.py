"""Trees of tensors and plain values, as named tensors plus strict JSON."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from evenstep.errors import UsageError
from evenstep.protocols import Piece, Stored


def split_tensors(tree: Any, tensors: dict[str, Piece], path: str = "") -> Any:
    """Move the tensors of `tree` into `tensors`, and return the rest as strict JSON."""
    if isinstance(tree, Tensor | Piece):
        name = path.lstrip("/")
        name += f"#{len(tensors)}" * (name in tensors)
        tensors[name] = tree if isinstance(tree, Piece) else Piece.whole(tree)
        return {"$tensor": name}
    if isinstance(tree, dict):
        items = {key: split_tensors(value, tensors, f"{path}/{key}") for key, value in tree.items()}
        is_plain = all(isinstance(key, str) and not key.startswith("$") for key in items)
        return items if is_plain else {"$items": list(items.items())}
    if isinstance(tree, list | tuple):
        values = [split_tensors(value, tensors, f"{path}/{i}") for i, value in enumerate(tree)]
        return values if isinstance(tree, list) else {"$tuple": values}
    if isinstance(tree, float) and not math.isfinite(tree):
        return {"$float": str(tree)}
    if tree is None or isinstance(tree, str | int | float):
        return tree
    raise UsageError(
        f"{path.lstrip('/')} is {type(tree).__name__}, which cannot be saved without pickle. "
        "Keep state in tensors, numbers, strings, lists and dicts."
    )


def join_tensors(tree: Any, tensors: Mapping[str, Stored]) -> Any:
    match tree:
        case {"$tensor": name}:
            return tensors[name]
        case {"$items": items}:
            return {key: join_tensors(value, tensors) for key, value in items}
        case {"$tuple": values}:
            return tuple(join_tensors(values, tensors))
        case {"$float": text}:
            return float(text)
        case dict():
            return {key: join_tensors(value, tensors) for key, value in tree.items()}
        case list():
            return [join_tensors(value, tensors) for value in tree]
    return tree


def merge_trees(first: Any, second: Any) -> Any:
    """Of two ranks' JSON. Where both have a value, it is the same."""
    if not isinstance(first, dict) or not isinstance(second, dict):
        return first
    return second | {key: merge_trees(value, second.get(key)) for key, value in first.items()}
