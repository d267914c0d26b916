"""A file's values under the names of the table, each read as the type that a rule needs."""

import json
import math
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self, TypeVar

from evenstep.config.validation import show
from evenstep.config.yaml_files import check_size
from evenstep.errors import UsageError, choices

D = TypeVar("D")

_ABSENT = (None, "", "None", "???")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")
_LARGEST = 1e30
_TRUTHS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


class Entry(NamedTuple):
    key: str
    """As the file has it."""
    name: str
    """As the table has it."""
    value: Any


def leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _is_one_line(value: object) -> bool:
    return isinstance(value, str | int | float) and not _CONTROL.search(str(value))


class Source:
    """A key that is null, empty or Python's `None` counts as absent."""

    def __init__(self, path: Path, entries: Iterable[Entry]) -> None:
        self.path, self.entries = path, list(entries)
        self._given = {e.name: e for e in self.entries if e.value not in _ABSENT}
        self.used: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def is_null(self, name: str) -> bool:
        """For fields that a null turns off, while only an absent key has the default."""
        return name not in self and any(entry.name == name for entry in self.entries)

    def first(self, *names: str) -> str:
        """The first of several spellings that the file has."""
        return next((name for name in names if name in self), names[0])

    def below(self, prefix: str) -> list[str]:
        return [name for name in self._given if name.startswith(prefix)]

    def raw(self, name: str) -> Any:
        self.used.add(name)
        return self._given[name].value if name in self else None

    def number(self, name: str, default: D) -> float | D:
        return default if (value := self.raw(name)) is None else self._as_number(name, value)

    def numbers(self, name: str) -> list[float]:
        return [self._as_number(name, word) for word in self.words(name)]

    def integer(self, name: str, default: D) -> int | D:
        if (number := self.number(name, None)) is None:
            return default
        return int(number) if number.is_integer() else self.refuse(name, "write a whole number")

    def count(self, name: str, default: D) -> int | D:
        number = self.integer(name, None)
        if number is not None and number < 1:
            self.refuse(name, "write a whole number from 1 up")
        return number or default

    def positive(self, name: str) -> int | None:
        """For fields that 0 or -1 turns off."""
        return max(0, self.integer(name, 0)) or None

    def flag(self, name: str, default: bool = False) -> bool:
        if (value := self.raw(name)) is None:
            return default
        truth = _TRUTHS.get(str(value).lower())
        return self.refuse(name, "write true or false") if truth is None else truth

    def text(self, name: str, default: D) -> str | D:
        if (value := self.raw(name)) is None:
            return default
        if not _is_one_line(value):
            self.refuse(name, "write one line of text")
        return "no" if value is False else str(value)  # YAML reads a bare `no` as false.

    def choice(self, name: str, options: Collection[str], default: D) -> str | D:
        if (word := self.text(name, None)) is None:
            return default
        if word.lower() not in options:
            self.refuse(name, f"there is no such value. {choices(word, options)[:-1]}")
        return word.lower()

    def words(self, name: str) -> list[str]:
        """From a list, or from text with commas or spaces."""
        value = self.raw(name)
        if not isinstance(value, list):
            return re.findall(r"[^\s,()]+", self.text(name, ""))
        if not all(map(_is_one_line, value)):
            self.refuse(name, "write a list of plain values")
        return [str(item) for item in value]

    def options(self, name: str) -> Self:
        """A nested mapping, also if it is written as JSON text."""
        if isinstance(value := self.raw(name), str):
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
                check_size(value, self.path)
        return self.part(name, value or {})

    def part(self, name: str, tree: object) -> Self:
        if not isinstance(tree, dict):
            self.refuse(name, "write keys with values")
        prefix = self._given[name].key if name in self else name
        return type(self)(self.path, (Entry(f"{prefix}.{k}", k, v) for k, v in leaves(tree)))

    def unused(self) -> list[str]:
        return [name for name in self._given if name not in self.used]

    def refuse(self, name: str, reason: str) -> NoReturn:
        entry = self._given.get(name)
        subject = f"{entry.key}={show(entry.value)}" if entry else name
        raise UsageError(f"{self.path}: {subject}: {reason}.")

    def _as_number(self, name: str, value: object) -> float:
        try:
            number = float(str(value))
        except ValueError:
            number = math.nan
        if not abs(number) < _LARGEST:
            self.refuse(name, "write a number, such as 3 or 2.5e-4")
        return number
