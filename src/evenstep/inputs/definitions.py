"""Digests and pickles what a notebook or a script has defined, as it is in memory.

There is no file to go by: a cell can be run again, and a script can be edited while it runs. Both
the digest and the pickle follow pickle's protocol, so that all that is sent also counts.
"""

import ast
import dis
import functools
import hashlib
import inspect
import io
import linecache
import marshal
import os
import pkgutil
import sys
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any

import cloudpickle

from evenstep.inputs.modules import is_library

_PLAIN = frozenset({bool, int, float, complex, str, type(None)})
_METHODS = (FunctionType, classmethod, staticmethod, property)
_BOOKKEEPING = ("_abc_impl", "_backward_cls")
"""What the metaclasses of `ABC` and `autograd.Function` put into a class."""
_CACHED = type(functools.cache(len))


def import_path(value: object) -> str | None:
    """Returns the shortest dotted path from which another process could import a value."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not (isinstance(module, str) and isinstance(name, str)) or module == "__main__":
        return None
    parts = module.split(".")
    for path in (".".join(parts[: count + 1]) for count in range(len(parts))):
        first, *rest = name.split(".")
        with suppress(KeyError, AttributeError):
            if functools.reduce(getattr, rest, vars(sys.modules[path])[first]) is value:
                return f"{path}.{name}"
    return None


class Definitions:
    """The digests of a value, and of all the names in `__main__` that it uses."""

    def __init__(self, name: str, value: object) -> None:
        self.digests: dict[str, str] = {}
        """By dotted name."""
        self.modules: set[str] = set()
        """The modules that they use."""
        self.files: set[str] = set()
        """The cells or scripts that their code comes from."""
        self.collections: dict[str, Sized] = {}
        """The lists, dicts and sets among them."""
        self.unpicklable: dict[str, Exception] = {}
        """The names that hold something such as a connection, of which only the type counts."""
        self._namespace = vars(sys.modules["__main__"])
        self._seen: dict[int, tuple[object, str]] = {}
        self._pending = [(name, value)]
        while self._pending:
            self._name, value = self._pending.pop()
            if (dotted := f"__main__.{self._name}") not in self.digests:
                self.digests[dotted] = _hash(self._digest(value).encode())
            if isinstance(value, list | dict | set):
                self.collections[self._name] = value

    def _digest(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return ascii(value)
        if type(value) in (bytes, bytearray):
            return _hash(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "itself"  # Held, so that its id is not used again.
            parts = ",".join(map(self._digest, self._parts_of(value)))
            self._seen[id(value)] = value, _hash(parts.encode())
        return self._seen[id(value)][1]

    def _parts_of(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind in (list, tuple):
            return [kind.__name__, *value]
        if kind is dict:
            return ["dict", *value, *value.values()]
        if kind in (set, frozenset):
            return ["set", *sorted(map(self._digest, value))]
        if isinstance(value, CodeType):
            return self._code(value)
        if isinstance(value, FunctionType | type | _CACHED) and import_path(value):
            self.modules.add(value.__module__)
            return [import_path(value)]
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            members = {
                name: member
                for name, member in vars(value).items()
                if isinstance(member, _METHODS) or not (_is_dunder(name) or name in _BOOKKEEPING)
            }
            return [value.__name__, kind if kind is not type else None, value.__bases__, members]
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        return _contents_of(value) or self._reduced(value)

    def _reduced(self, value: Any) -> list[Any]:
        reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
        try:
            parts = _reduce_specially(value) or (
                reducer(value) if reducer else value.__reduce_ex__(4)
            )
        except Exception as error:
            self.unpicklable.setdefault(self._name, error)
            return [type(value)]
        if isinstance(parts, str):
            return [getattr(value, "__module__", None), parts]
        return [list(part) if isinstance(part, Iterator) else part for part in parts]

    def _function(self, function: FunctionType) -> list[Any]:
        code, cells = function.__code__, []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # It is still empty.
                cells.append(cell.cell_contents)
        held = [function.__defaults__, function.__kwdefaults__, cells, vars(function)]
        if is_library(code.co_filename):  # Such as the wrapper of `torch.no_grad()`.
            return [code.co_qualname, held]
        used = {n: function.__globals__[n] for n in _globals_in(code) if n in function.__globals__}
        if function.__globals__ is not self._namespace:
            return [code, held, used]
        self._pending += used.items()
        return [code, held]

    def _code(self, code: CodeType) -> list[Any]:
        """Returns the instructions, in which layout, comments and docstrings leave no trace."""
        self.files.add(code.co_filename)
        bytecode: Any = dis.Bytecode(code)
        steps = [step for step in bytecode if step.opname not in ("NOP", "EXTENDED_ARG")]
        place = functools.partial(bisect_left, [step.offset for step in steps])
        parts: list[Any] = []
        for step in steps:
            if step.opname == "STORE_NAME" and step.argval in ("__doc__", "__firstlineno__"):
                parts.pop()
            elif step.opcode in dis.hasconst:
                parts.append((step.opname, code.co_consts[step.arg]))
            elif step.opcode in dis.hasjrel:
                parts.append((step.opname, place(step.argval)))
            else:
                parts.append(f"{step.opname} {step.argval} {step.argrepr}")
            if step.opname == "IMPORT_NAME":
                self.modules.add(step.argval)
        handlers = [tuple(map(place, entry[:3])) for entry in bytecode.exception_entries]
        return [tuple(inspect.getargs(code)), code.co_argcount, handlers, *parts]


def _globals_in(code: CodeType) -> Iterator[str]:
    steps = (step for inner in _with_nested(code) for step in dis.get_instructions(inner))
    return (s.argval for s in steps if "GLOBAL" in s.opname and not _is_dunder(s.argval))


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _contents_of(value: Any) -> list[Any] | None:
    """Returns the contents of a tensor, array or frame, whose pickles also tell of their memory."""
    torch, numpy, pandas = map(sys.modules.get, ("torch", "numpy", "pandas"))
    if torch and isinstance(value, torch.Tensor):
        if value.layout is not torch.strided or value.is_quantized or value.is_meta:
            return None
        flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu")
        flat.view(value.shape).copy_(value.detach())
        content = _hash(flat.view(torch.uint8).numpy()) if value.numel() else ""
        return [type(value), str(value.dtype), tuple(value.shape), value.requires_grad, content]
    if numpy and type(value) in (numpy.ndarray, numpy.memmap):
        flat = value.ravel()
        content = flat.tolist() if value.dtype.hasobject else _hash(flat.view(numpy.uint8))
        return [str(value.dtype), value.shape, content]
    if pandas and isinstance(value, pandas.DataFrame):
        return [value.index, value.attrs, *value.items()]
    if pandas and isinstance(value, pandas.Series | pandas.Index):
        labels = value.index if isinstance(value, pandas.Series) else list(value.names)
        categories = getattr(value.dtype, "categories", None)
        return [value.name, labels, str(value.dtype), categories, value.to_numpy()]
    return None


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _hash(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def unlike_source(module: ModuleType, source: bytes) -> Iterator[str]:
    """Yields the functions and constants of an imported module that its source has otherwise."""
    if type(module.__loader__) is not SourceFileLoader:  # Such as pytest's, which rewrites it.
        return
    tree, written = ast.parse(source), dict[str, list[dict[str, str]]]()
    for code in _with_nested(compile(tree, "", "exec", dont_inherit=True)):
        written.setdefault(code.co_qualname, []).append(Definitions("", code).digests)
    for path, digests in written.items():
        found: Any = module
        for name in path.split("."):
            found = getattr(found, "__dict__", {}).get(name)
        homes = vars(module), vars(sys.modules["__main__"])
        if isinstance(found, FunctionType) and any(found.__globals__ is home for home in homes):
            is_wrapper = found.__globals__ is homes[0] and found.__code__.co_qualname != path
            if not is_wrapper and Definitions("", found.__code__).digests not in digests:
                yield path
    stores = [n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and type(n.ctx) is ast.Store]
    for node in reversed(tree.body):
        match node:
            case ast.ImportFrom(names=[ast.alias("*")]):  # It may have replaced any before it.
                return
            case ast.Assign([ast.Name(name)], ast.Constant(value)) if stores.count(name) == 1:
                if repr(vars(module).get(name, value)) != repr(value):
                    yield name


# Pickling


def dump(values: Mapping[str, object], file: IO[bytes]) -> None:
    """Pickles values, with the code of those that another process could not import."""
    _Pickler(file).dump(dict(values))


def copy_of(values: Mapping[str, object]) -> bytes:
    dump(values, file := io.BytesIO())
    return file.getvalue()


def sources_of(files: set[str]) -> dict[str, list[str]]:
    """Returns the lines of cells and scripts, for another process's tracebacks."""
    return {file: lines for file in files if (lines := linecache.getlines(file))}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        parts = _reduce_specially(value) or super().reducer_override(value)
        if isinstance(value, type) and parts is not NotImplemented and len(parts) > 2:
            # Without cloudpickle's tracking id, by which loading would overwrite the original.
            make, (*arguments, _, extra), *rest = parts
            return make, (*arguments, None, extra), *rest
        return parts


def _reduce_specially(value: Any) -> tuple[Any, ...] | None:
    """Returns how to pickle what cloudpickle refuses or gets wrong."""
    if isinstance(value, CodeType):  # With its file's name, for tracebacks.
        return marshal.loads, (marshal.dumps(value),)
    if isinstance(value, _CACHED) and not import_path(value):
        return _cached, (value.__wrapped__, value.cache_parameters())
    if isinstance(value, functools.cached_property):
        return functools.cached_property, (value.func,), {"attrname": value.attrname}
    if value is os.environ:
        return pkgutil.resolve_name, ("os:environ",)
    for module in ("random", "numpy.random") if inspect.isroutine(value) else ():
        # As a method, it would bring along a copy of the generator that the run is to seed.
        if getattr(sys.modules.get(module), name := getattr(value, "__name__", ""), None) is value:
            return pkgutil.resolve_name, (f"{module}:{name}",)
    return None


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
