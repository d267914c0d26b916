"""Digests of the classes and functions in `__main__`, as they are in memory.

A notebook has no file to compare, and a script may define a name twice.
"""

import ast
import dis
import inspect
import json
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType

from evenstep.config.user_code import structure_of
from evenstep.inputs.digests import digest_text

_PLAIN = (bool, int, float, complex, str, bytes, type(None))


class Definitions:
    """What some names of `__main__` depend on there."""

    def __init__(self, names: Iterable[str], digest_data: Callable[[object], str]) -> None:
        self.digests: dict[str, str] = {}
        """By dotted name."""
        self.modules: set[str] = set()
        """The other modules that they use."""
        self._digest_data, self._namespace = digest_data, vars(sys.modules["__main__"])
        self._pending, self._open = list(names), set[int]()
        while self._pending:
            name = self._pending.pop()
            if name in self._namespace and f"__main__.{name}" not in self.digests:
                described = json.dumps(self._describe(self._namespace[name]), sort_keys=True)
                self.digests[f"__main__.{name}"] = digest_text(described)

    def _describe(self, value: object) -> object:
        if isinstance(value, _PLAIN):
            return repr(value)
        if id(value) in self._open:
            return "itself"
        self._open.add(id(value))
        try:
            return self._parts_of(value)
        finally:
            self._open.remove(id(value))

    def _parts_of(self, value: object) -> object:
        describe = self._describe
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            return value.__name__
        if isinstance(value, list | tuple | set | frozenset | dict):
            items = map(describe, value.items() if isinstance(value, dict) else value)
            return sorted(map(str, items)) if isinstance(value, set | frozenset) else list(items)
        if isinstance(value, partial):
            return describe([value.func, value.args, value.keywords])
        if isinstance(value, property):
            return describe(value.fget)
        if inner := getattr(value, "__wrapped__", None) or getattr(value, "func", None):
            is_own = isinstance(value, FunctionType) and value.__globals__ is self._namespace
            return [describe(inner), self._function(value) if is_own else None]  # type: ignore[arg-type]
        if isinstance(value, FunctionType | type) and value.__module__ != "__main__":
            self.modules.add(str(value.__module__))
            return value.__qualname__
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            members = {
                name: member
                for name, member in vars(value).items()
                if not name.startswith(("__", "_abc_")) or isinstance(member, FunctionType)
            }
            return describe([value.__bases__, members])
        attributes = getattr(value, "__dict__", {})
        public = {name: item for name, item in attributes.items() if not name.startswith("_")}
        is_own = type(value).__module__ in ("__main__", "argparse", "types", "omegaconf")
        text = str(value) if type(value).__module__ == "pathlib" else self._digest_data(value)
        return [describe(type(value)), text, describe(public) if is_own else None]

    def _function(self, function: FunctionType) -> object:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        self._pending += [name for name in _globals_in(function.__code__) if name[:2] != "__"]
        values = [function.__defaults__, function.__kwdefaults__, cells]
        return [_body_of(function.__code__), self._describe(values)]


def _globals_in(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if "GLOBAL" in step.opname)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_in(constant)


def _body_of(code: CodeType) -> object:
    """Returns the source's structure where that is known, since bytecode changes with Python."""
    if code.co_filename != "<string>":  # Whose lines Python may take from another string.
        with suppress(OSError, SyntaxError):
            return structure_of(ast.parse(textwrap.dedent(inspect.getsource(code))))
    constants = [
        _body_of(c)
        if isinstance(c, CodeType)
        else sorted(map(repr, c))
        if isinstance(c, frozenset)
        else repr(c)
        for c in code.co_consts
    ]
    return [code.co_code.hex(), code.co_names, constants]
