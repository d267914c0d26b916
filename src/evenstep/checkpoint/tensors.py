"""Trees of tensors and plain values, as safetensors plus JSON."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from evenstep.errors import UsageError, listing


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Tied tensors are written under each of their names, so that the file loads strictly."""
    storages: set[int] = set()
    separate = {}
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        separate[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    path.touch()
    mode = path.stat().st_mode
    save_file(separate, path, metadata={"format": "pt"})
    path.chmod(mode)  # safetensors may leave the file readable by its owner alone.


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Reads safetensors, or a state dict that torch saved. Neither way runs code."""
    try:
        if path.suffix.lower() not in (".pt", ".pth", ".bin"):
            # Cloned, so that nothing stays mapped to a file that may be pruned.
            return {name: tensor.clone() for name, tensor in load_file(path).items()}
        loaded = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # What torch.load raises depends on how the file is damaged.
        loaded = None
    if not isinstance(loaded, dict) or not all(isinstance(v, Tensor) for v in loaded.values()):
        raise UsageError(
            f"{path} is not an intact file of weights. Use safetensors, or a plain state dict "
            "from torch.save(model.state_dict(), ...)."
        )
    return loaded


def check_fit(source: object, saved: Mapping[str, Tensor], needed: Mapping[str, Tensor]) -> None:
    shapes = [
        f"{name} ({list(saved[name].shape)} against {list(needed[name].shape)})"
        for name in needed
        if name in saved and saved[name].shape != needed[name].shape
    ]
    faults = {
        "missing": [name for name in needed if name not in saved],
        "not in the model": [name for name in saved if name not in needed],
        "of another shape": shapes,
    }
    if any(faults.values()):
        found = "; ".join(f"{kind}: {listing(names, 4)}" for kind, names in faults.items() if names)
        raise UsageError(
            f"The weights in {source} do not fit the model. Weights {found}. "
            "Use the model settings that they were trained with."
        )


def split_tensors(tree: Any, tensors: dict[str, Tensor], path: str = "") -> Any:
    """Move the tensors of `tree` into `tensors`, and return the rest as strict JSON."""
    if isinstance(tree, Tensor):
        name = path.lstrip("/")
        name += f"#{len(tensors)}" * (name in tensors)
        tensors[name] = tree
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


def join_tensors(tree: Any, tensors: Mapping[str, Tensor]) -> Any:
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
