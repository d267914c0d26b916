"""A digest of a data set's content, cheap enough to take at every start."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from evenstep.data.batches import own_attribute
from evenstep.data.streams import Stream

WHOLE_UP_TO_BYTES = 256 << 20
"""Of a larger array, evenly spaced rows of this total size are read."""
WHOLE_UP_TO_ITEMS = 1_000_000
_DEEPEST = 8


def fingerprint(dataset: object, size: int | None, probes: list[Any]) -> bytes:
    """Covers the length, the arrays and lists that the data set holds, and a few samples.

    A data set that knows better says so with a `fingerprint` attribute.
    """
    has_own = bool(own_attribute(dataset, "fingerprint"))
    digest = hashlib.sha256(str(size).encode())
    _feed(digest, [_content(dataset), [] if has_own else probes])
    return digest.digest()


def digest_of(value: object) -> bytes:
    digest = hashlib.sha256()
    _feed(digest, value)
    return digest.digest()


def _content(holder: object, depth: int = 0) -> list[object]:
    """The arrays and lists inside a data set, and inside those that it wraps.

    Single values are left out, since they may be a process id or a time.
    """
    if isinstance(holder, Subset):
        return [np.asarray(holder.indices), _content(holder.dataset, depth)]
    if isinstance(holder, torch.Tensor | np.ndarray):
        return [holder]
    if isinstance(holder, list | tuple):
        is_nested = any(map(_is_data_set, holder[:1]))
        every = 1 + len(holder) // WHOLE_UP_TO_ITEMS
        return [_content(item, depth) for item in holder] if is_nested else [holder[::every]]
    if depth > _DEEPEST or not (isinstance(holder, Mapping) or _is_data_set(holder)):
        return []
    if not isinstance(holder, Mapping) and (own := getattr(holder, "fingerprint", None)):
        return [str(own() if callable(own) else own)]
    values = (
        holder.values() if isinstance(holder, Mapping) else getattr(holder, "__dict__", {}).values()
    )
    return [_content(value, depth + 1) for value in values]


def _is_data_set(value: object) -> bool:
    plain = (torch.Tensor, np.ndarray, Mapping, list, tuple, str, bytes)
    return isinstance(value, Stream) or (
        hasattr(value, "__getitem__") and not isinstance(value, plain)
    )


def _feed(digest: "hashlib._Hash", value: object) -> None:
    if isinstance(value, torch.Tensor | np.ndarray):
        digest.update(f"{str(value.dtype).removeprefix('torch.')}{tuple(value.shape)}".encode())
        digest.update(_bytes_of(value))
    elif isinstance(value, Mapping):
        _feed(digest, list(value.items()))
    elif isinstance(value, list | tuple):
        for item in value:
            _feed(digest, item)
    elif isinstance(value, str) and value.startswith("/") and "\n" not in value:
        _feed(digest, value.rpartition("/")[2])  # Where files lie may differ from node to node.
    elif isinstance(value, str | bytes | int | float | np.generic):
        digest.update(f"{value!s},".encode(errors="replace"))
    # Other objects are left out: their text may hold an address that differs at each start.


def _bytes_of(array: Any) -> Any:
    if isinstance(array, torch.Tensor) and array.layout is not torch.strided:
        return b""
    if array.nbytes > WHOLE_UP_TO_BYTES:
        rows = max(1, len(array) * WHOLE_UP_TO_BYTES // array.nbytes)
        # In runs of rows, so that a memory-mapped file is not read from end to end.
        run = max(1, rows // 1024)
        starts = np.linspace(0, len(array) - run, rows // run, dtype=np.int64)
        pieces = [_whole(array[start : start + run]) for start in starts.tolist()]
        return b"".join(map(bytes, pieces))
    return _whole(array)


def _whole(array: Any) -> Any:
    if isinstance(array, torch.Tensor):
        flat = array.detach().cpu().contiguous().reshape(-1)
        return flat.view(torch.uint8).numpy().data if flat.numel() else b""
    return b"" if array.dtype.hasobject else array.tobytes()
