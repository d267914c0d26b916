"""A digest of a data set's content, cheap enough to take at every start."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from evenstep.data.batches import Indexed

_WHOLE_UP_TO_BYTES = 256 << 20
"""Of a larger array, evenly spaced rows of this total size are read."""


def fingerprint(dataset: Indexed, probes: list[Any]) -> bytes:
    """Covers the length, the arrays that the data set holds, and a few samples.

    A data set that knows better says so with a `fingerprint` attribute.
    """
    digest = hashlib.sha256(str(len(dataset)).encode())
    if own := getattr(dataset, "fingerprint", None):
        _feed(digest, str(own() if callable(own) else own))
    else:
        _feed(digest, [_held_arrays(dataset), probes])
    return digest.digest()


def digest_of(value: object) -> bytes:
    digest = hashlib.sha256()
    _feed(digest, value)
    return digest.digest()


def _held_arrays(dataset: object) -> object:
    if isinstance(dataset, list | tuple):
        return dataset
    if isinstance(dataset, Subset):
        return [np.asarray(dataset.indices), _held_arrays(dataset.dataset)]
    if isinstance(dataset, ConcatDataset):
        return [_held_arrays(part) for part in dataset.datasets]
    attributes = getattr(dataset, "__dict__", {}).values()
    values = [item for held in attributes for item in (held if type(held) is tuple else [held])]
    return [value for value in values if isinstance(value, torch.Tensor | np.ndarray)]


def _feed(digest: "hashlib._Hash", value: object) -> None:
    if isinstance(value, torch.Tensor | np.ndarray):
        digest.update(f"{str(value.dtype).removeprefix('torch.')}{tuple(value.shape)}".encode())
        digest.update(_bytes_of(value))
    elif isinstance(value, Mapping):
        _feed(digest, list(value.items()))
    elif isinstance(value, list | tuple):
        for item in value:
            _feed(digest, item)
    elif isinstance(value, str | bytes | int | float | np.generic):
        digest.update(f"{value!s},".encode(errors="replace"))
    # Other objects are left out: their text may hold an address that differs at each start.


def _bytes_of(array: Any) -> Any:
    if isinstance(array, torch.Tensor) and array.layout is not torch.strided:
        return b""
    if array.nbytes > _WHOLE_UP_TO_BYTES:
        rows = max(1, len(array) * _WHOLE_UP_TO_BYTES // array.nbytes)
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
