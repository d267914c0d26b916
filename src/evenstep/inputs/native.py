"""Audit events for the libraries that open files outside Python, where no audit hook sees it."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

READ, WRITE = "evenstep.read", "evenstep.write"

OPENERS: dict[str, dict[str, int]] = {
    "cv2": {"imread": 0, "imreadmulti": 0},
    "h5py": {"File.__init__": 1},
    "lmdb": {"open": 0},
    "polars": {
        f"{verb}_{kind}": 0
        for verb in ("read", "scan")
        for kind in ("csv", "ipc", "ndjson", "parquet")
    },
    "pyarrow": {"input_stream": 0, "memory_map": 0},
    "pyarrow.csv": {"open_csv": 0, "read_csv": 0},
    "pyarrow.dataset": {"dataset": 0},
    "pyarrow.feather": {"read_table": 0},
    "pyarrow.ipc": {"open_file": 0, "open_stream": 0},
    "pyarrow.json": {"read_json": 0},
    "pyarrow.parquet": {"ParquetDataset.__init__": 1, "ParquetFile.__init__": 1},
    "safetensors": {"safe_open": 0},
    "safetensors.numpy": {"safe_open": 0},
    "safetensors.torch": {"safe_open": 0},
    "sentencepiece": {"SentencePieceProcessor.LoadFromFile": 1},
    "soundfile": {"SoundFile.__init__": 1},
    "tokenizers": {"Tokenizer.from_file": 0},
    "torch": {"from_file": 0, "jit.load": 0},
    "torchvision.io.image": {"read_file": 0},
}
"""By module: its functions that open a file, each with the place of the argument that names it."""
_WRITERS: dict[str, dict[str, int]] = {
    "cv2": {"imwrite": 0},
    "pyarrow.parquet": {"ParquetWriter.__init__": 1},
    "safetensors.numpy": {"serialize_file": 1},
    "safetensors.torch": {"serialize_file": 1},
    "torch": {"save": 1},
}
_WRITING_MODES = ("w", "w+", "w-", "x", "a")


def announce_native_opens() -> None:
    """Makes those functions raise `READ` or `WRITE`, in modules that are or will be imported."""
    import wrapt

    for event, table in ((READ, OPENERS), (WRITE, _WRITERS)):
        for module, functions in table.items():
            wrapt.register_post_import_hook(functools.partial(_patch, event, functions), module)


def _patch(event: str, functions: dict[str, int], module: object) -> None:
    for dotted, place in functions.items():
        *parents, name = dotted.split(".")
        with suppress(AttributeError, TypeError):  # Another version may lack it.
            owner = functools.reduce(getattr, parents, module)
            announcing = _announcing(getattr(owner, name), event, place)
            is_static = isinstance(owner, type) and not place
            setattr(owner, name, staticmethod(announcing) if is_static else announcing)


def _announcing(function: Callable[..., Any], event: str, place: int) -> Any:
    import wrapt

    def announce(*args: Any, **kwargs: Any) -> Any:
        path, *others = [*args[place:], *kwargs.values()] or [None]
        is_writing = any(isinstance(other, str) and other in _WRITING_MODES for other in others)
        sys.audit(WRITE if is_writing else event, path)
        return function(*args, **kwargs)

    if inspect.isclass(function):  # A proxy, which still works in annotations and `isinstance`.
        return wrapt.FunctionWrapper(
            function, lambda _, __, args, kwargs: announce(*args, **kwargs)
        )
    return functools.wraps(function)(announce)
