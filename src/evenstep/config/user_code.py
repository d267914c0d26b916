"""A fingerprint of the source behind the user's own `_target_`s, taken without running it."""

import ast
import hashlib
import json
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

from evenstep.config.problem import CustomTask
from evenstep.config.settings import Settings

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def code_fingerprint(settings: Settings) -> str | None:
    """Covers the targets' modules and the user's modules that they import, but no library.

    Comments, docstrings and formatting do not count.
    """
    pending = list(_targets(settings.stored()))
    if isinstance(settings.task, CustomTask):
        pending += settings.task.metrics.values()
    seen: set[str] = set()
    modules: dict[str, Any] = {}
    while pending:
        if (dotted := pending.pop()) in seen:
            continue
        seen.add(dotted)
        for spec in _own_modules(dotted):
            if spec.name not in modules and (tree := _parse(spec)):
                modules[spec.name] = _structure(tree)
                pending += _imports(tree, spec.parent or "")
    text = json.dumps(modules, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16] if modules else None


def _targets(tree: object) -> Iterator[str]:
    if isinstance(tree, dict) and "_target_" in tree:
        yield str(tree["_target_"])
    if isinstance(tree, dict | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from _targets(child)


def _own_modules(dotted: str) -> Iterator[ModuleSpec]:
    """The packages and the module along a dotted path, unless they belong to a library."""
    top, *rest = dotted.split(".")
    if top in sys.stdlib_module_names or top == "evenstep":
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
    return in_stdlib or not _LIBRARY_FOLDERS.isdisjoint(path.parts)


def _parse(spec: ModuleSpec) -> ast.Module | None:
    if not spec.origin or not spec.origin.endswith(".py"):
        return None
    try:
        return ast.parse(Path(spec.origin).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return None  # If the run needs this module, importing it will say what is wrong.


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


def _structure(node: object) -> Any:
    """Like `ast.dump`, but without the empty fields that differ between Python versions."""
    if isinstance(node, list):
        return [_structure(item) for item in node]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {name: value for name, value in ast.iter_fields(node) if value not in (None, [])}
    if isinstance(node, _DOCUMENTED):
        fields["body"] = node.body[ast.get_docstring(node) is not None :]
    return [type(node).__name__, {name: _structure(value) for name, value in fields.items()}]
