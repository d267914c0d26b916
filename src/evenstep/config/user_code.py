"""Finds the source behind the user's own `_target_`s, without running it."""

import ast
import hashlib
import json
import linecache
import pickle
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

from evenstep.config.settings import Settings

LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
COLLECTIONS = "<collections>"
"""Among the values that are sent: the lists, dicts and sets that they use, with their lengths."""
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class Module:
    """The source and the place of one of the user's modules."""

    file: str | None
    """None for a folder without an `__init__.py`."""
    source: bytes
    package_folders: tuple[str, ...] | None


@dataclass(frozen=True)
class SentCode:
    """The targets in `__main__` that a notebook or a script has sent along with `evenstep.run`."""

    file: str
    """Their pickle, which only a process that calls one of them loads."""
    digests: dict[str, dict[str, str]]
    """For each target, those of itself and of the names that it uses."""
    modules: dict[str, frozenset[str]]
    """For each target, the modules that it uses."""
    sources: dict[str, list[str]]
    """The lines of their cells."""


@dataclass(frozen=True)
class Snapshot:
    """The user's modules as they were at one moment."""

    modules: dict[str, Module]
    fingerprint: str | None
    """A hash in which comments, docstrings and formatting do not count."""
    sent: SentCode | None = None


_received: SentCode | None = None
_values: dict[str, dict[str, object]] = {}
"""What has been unpickled, by file."""


def receive(code: SentCode | None) -> None:
    """Makes this process take the targets in `__main__` from what was sent."""
    global _received
    _received = code


def received() -> SentCode | None:
    return _received


@contextmanager
def receiving(code: SentCode, values: dict[str, object]) -> Iterator[None]:
    """Takes the targets in `__main__` from `values` within the block."""
    before, _values[code.file] = _received, values
    receive(code)
    try:
        yield
    finally:
        receive(before)
        del _values[code.file]


def sent_values() -> dict[str, object] | None:
    """Returns the targets that this process has received, by name. This runs the user's code."""
    if _received and _received.file not in _values:
        for file, lines in _received.sources.items():
            linecache.cache[file] = (sum(map(len, lines)), None, lines, file)
        with Path(_received.file).open("rb") as pickled:
            _values[_received.file] = pickle.load(pickled)
    return _values[_received.file] if _received else None


def changed_collections() -> list[str]:
    """Returns the sender's lists, dicts and sets whose copies have grown or shrunk here."""
    collections: Any = _values.get(_received.file, {}).get(COLLECTIONS, {}) if _received else {}
    return [name for name, (held, length) in collections.items() if len(held) != length]


def names_in_main(targets: Iterable[str]) -> list[str]:
    return sorted({target.split(".")[1] for target in targets if target.startswith("__main__.")})


def take_snapshot(targets: Iterable[str]) -> Snapshot:
    """Returns the targets' modules and the user's modules that they import, but no library."""
    pending, seen = list(targets), set[str]()
    modules: dict[str, Module] = {}
    structures: dict[str, Any] = {}
    sent = _received if names_in_main(pending) else None
    for name in names_in_main(pending):
        if sent and name in sent.digests:
            structures[f"__main__.{name}"] = sent.digests[name]
            pending += sent.modules[name]
    while pending:
        if (dotted := pending.pop()) in seen:
            continue
        seen.add(dotted)
        for spec in _own_modules(dotted):
            folders = spec.submodule_search_locations
            in_folders = None if folders is None else tuple(folders)
            if spec.origin is None:
                modules[spec.name] = Module(None, b"", in_folders)
            elif spec.name not in modules and (parsed := _parse(spec.origin, spec.parent or "")):
                source, structures[spec.name], imports = parsed
                modules[spec.name] = Module(spec.origin, source, in_folders)
                pending += imports
    digest = hashlib.sha256(json.dumps(structures, sort_keys=True).encode()).hexdigest()
    return Snapshot(modules, digest[:16] if structures else None, sent)


def targets_of(settings: Settings) -> frozenset[str]:
    stored = settings.stored()
    functions = [metric for metric in stored["task"]["metrics"].values() if isinstance(metric, str)]
    return frozenset([*_targets(stored), *functions])


def _targets(tree: object) -> Iterator[str]:
    if isinstance(tree, dict) and "_target_" in tree:
        yield str(tree["_target_"])
    if isinstance(tree, dict | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from _targets(child)


def _own_modules(dotted: str) -> Iterator[ModuleSpec]:
    """Yields the packages and the module along a dotted path, unless they belong to a library."""
    top, *rest = dotted.split(".")
    if top in sys.stdlib_module_names or top in ("evenstep", "__main__"):
        return
    try:
        spec = find_spec(top)
    except (ImportError, ValueError):
        return
    while spec and not _is_library(spec):
        yield spec
        if not rest or not spec.submodule_search_locations:
            return
        folders, name = list(spec.submodule_search_locations), rest.pop(0)
        # Under its short name, since a dotted one makes the finder look for imported parents.
        full_name, spec = f"{spec.name}.{name}", PathFinder.find_spec(name, folders)
        if spec:
            spec.name = full_name
            if spec.origin is None:
                spec.submodule_search_locations = [str(Path(f, name)) for f in folders]


def _is_library(spec: ModuleSpec) -> bool:
    path = Path(spec.origin or ".")
    in_stdlib = path.is_relative_to(sysconfig.get_path("stdlib"))
    return in_stdlib or not LIBRARY_FOLDERS.isdisjoint(path.parts)


def _parse(file: str, package: str) -> tuple[bytes, Any, tuple[str, ...]] | None:
    if not file.endswith(".py"):
        return None
    try:
        source = Path(file).read_bytes()
        return source, *_analyse(source, package)
    except (OSError, SyntaxError, ValueError):
        return None  # If the run needs this module, importing it will say what is wrong.


@lru_cache(maxsize=16)
def _analyse(source: bytes, package: str) -> tuple[Any, tuple[str, ...]]:
    """Returns a module's structure and the names that it imports."""
    tree = ast.parse(source)
    try:
        structure = structure_of(tree)
    except RecursionError:  # Generated code can be nested that deeply.
        structure = hashlib.sha256(source).hexdigest()
    return structure, tuple(_imports(tree, package))


def _imports(tree: ast.Module, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            try:
                module = resolve_name("." * node.level + (node.module or ""), package)
            except ImportError:
                continue
            yield from (f"{module}.{alias.name}" for alias in node.names)


def structure_of(node: object) -> Any:
    """Returns a syntax tree as lists, without docstrings and the fields that Python may add."""
    if isinstance(node, list):
        return [structure_of(item) for item in node]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {name: value for name, value in ast.iter_fields(node) if value not in (None, [])}
    if isinstance(node, _DOCUMENTED):
        fields["body"] = node.body[ast.get_docstring(node) is not None :]
    return [type(node).__name__, {name: structure_of(value) for name, value in fields.items()}]
