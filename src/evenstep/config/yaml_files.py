"""Reads and writes YAML as people mean it, however their editor saved it."""

import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from evenstep.config.decoding import decode
from evenstep.errors import UsageError

SUFFIXES = (".yaml", ".yml", ".YAML", ".YML")
MAX_BYTES = 1_000_000
MAX_VALUES = 50_000
MAX_DEPTH = 30

_LETTERS_A_VALUE = 100
"""Long text counts as several values, since an alias can repeat it too."""

_SMALL = 8000
"""libyaml recurses on the C stack, which no text this short can exhaust."""

_MISFITS = (ValueError, LookupError, AttributeError, TypeError, OverflowError)
"""What PyYAML lets through for a value such as `!!bool maybe`."""

_INT, _FLOAT, _DATE, _MERGE = (
    f"tag:yaml.org,2002:{name}" for name in ("int", "float", "timestamp", "merge")
)
_NUMBERS = {
    _INT: r"[-+]?[0-9][0-9_]*$",
    _FLOAT: r"[-+]?(([0-9][0-9_]*\.?[0-9_]*|\.[0-9][0-9_]*)([eE][-+]?[0-9]+)?"
    r"|\.(inf|Inf|INF|nan|NaN|NAN))$",
}


class _TooLargeError(Exception):
    pass


class _Loader(yaml.SafeLoader):
    """A loader that, unlike YAML 1.1, does not read 12:00:00 as 43200, 010 as 8 or 1e-3 as text."""

    def __init__(self, text: str, repeated: list[str] | None = None) -> None:
        super().__init__(text)
        self._repeated = repeated
        self._values = self._depth = 0
        self._sizes: dict[yaml.Node | None, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        """Counts what each alias stands for, before `<<` can copy it a billion times."""
        is_alias, before = self.check_event(yaml.AliasEvent), self._values
        self._depth += 1
        if before > MAX_VALUES or self._depth > MAX_DEPTH + 1:
            raise _TooLargeError
        node = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias:  # One that is inside its own anchor has no size yet, and no end.
            self._values += self._sizes.get(node, MAX_VALUES + 1)
        else:
            letters = len(node.value) if isinstance(node, yaml.ScalarNode) else 0
            self._values += 1 + letters // _LETTERS_A_VALUE
            self._sizes[node] = self._values - before
        if self._values > MAX_VALUES:
            raise _TooLargeError
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen and key.tag != _MERGE:
                if self._repeated is None:
                    problem = f"{key.value} appears twice; merge the two"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                self._repeated.append(key.value)
            seen.add(key.value)
        return node


class _Dumper(yaml.SafeDumper):
    """Quotes whatever text either `_Loader` or a YAML 1.1 reader would take for a number."""


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag not in (_INT, _FLOAT, _DATE)]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _tag, _pattern in _NUMBERS.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(_tag, re.compile(_pattern), list("-+.0123456789"))
_Loader.add_constructor(_INT, lambda _, node: int(str(node.value).replace("_", "")))


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise UsageError(f"{path} is larger than the {MAX_BYTES:,} bytes allowed for settings.")
    return decode(raw, path, "Save it as UTF-8. As it is, it is not valid YAML")


def parse_mapping(text: str, path: Path, repeated: list[str] | None = None) -> dict[str, Any]:
    """Returns the settings in a text. A repeated key is refused, or added to `repeated`."""
    try:
        tree = _Loader(text, repeated).get_single_data()
    except _TooLargeError:
        raise _too_large(path) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = " Indent with spaces." if "'\\t'" in str(error.problem) else ""
        raise UsageError(f"{path}{line}: this is not valid YAML: {error.problem}.{fix}") from None
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {str(error).splitlines()[0]}.") from None
    except _MISFITS:
        raise UsageError(f"{path} is not valid YAML: a value does not fit its type.") from None
    if not isinstance(tree, dict | None):
        raise UsageError(f"{path} must hold settings, as lines of the form `key: value`.")
    check_size(tree, path)
    return tree or {}


def read_mapping(path: Path) -> dict[str, Any]:
    return parse_mapping(read_text(path), path)


def read_dumped(path: Path) -> dict[str, Any]:
    """Reads what `dump` has written, ten times as fast. Anything odd goes the usual way."""
    text = read_text(path)
    is_plain = len(text) < _SMALL and "<<" not in text and hasattr(yaml, "CSafeLoader")
    with suppress(yaml.YAMLError, *_MISFITS):
        if is_plain and isinstance(tree := yaml.load(text, _fast_loader()), dict):
            check_size(tree, path)
            return tree
    return parse_mapping(text, path)


@cache
def _fast_loader() -> Any:
    rules = ("yaml_implicit_resolvers", "yaml_constructors")
    return type("FastLoader", (yaml.CSafeLoader,), {name: getattr(_Loader, name) for name in rules})


def dump(tree: dict[str, Any]) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def check_size(tree: object, path: Path) -> None:
    """Refuses a tree that is too large. Aliases let a small file stand for an endless one."""
    pending, count = [(tree, 0)], 0
    while pending:
        value, depth = pending.pop()
        count += 1
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise _too_large(path)
        if isinstance(value, dict | list):
            children = value.values() if isinstance(value, dict) else value
            pending += [(child, depth + 1) for child in children]


def _too_large(path: Path) -> UsageError:
    return UsageError(f"{path} expands to more than {MAX_VALUES:,} values or {MAX_DEPTH} levels.")
