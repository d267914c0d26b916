"""Reads another trainer's file into plain values without secrets. Nothing in it is run."""

import json
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self, TypeVar

from evenstep.config import yaml_files
from evenstep.config.settings import show
from evenstep.config.yaml_files import check_size
from evenstep.errors import UsageError, choices
from evenstep.masking import TOKEN_SHAPES, is_secret

# Secrets are taken out as a file is read, so that nothing later can write one.


REDACTED = "REDACTED"

_SECRET_KEY = re.compile(
    r"(^|_)(secret|password|passwd|api_?key|access_key|secret_key|private_key)$"
    r"|(^|(hub|hf|auth|access|api|wandb)_)token$",
    re.IGNORECASE,
)
_TOKEN = re.compile(TOKEN_SHAPES)
_LOGIN = re.compile(r"(?<=://)[^\s:/@]{0,200}(:[^\s@]{0,500})?@")
_QUERY = re.compile(r"(://[^\s?]{0,2000})\?\S*")
_SHORTEST = 8
"""A shorter secret, such as `none`, would be found in harmless text."""
_MOST = 100


def redacted(tree: dict[str, Any]) -> dict[str, Any]:
    secrets = sorted(set(_secrets(tree)), key=len, reverse=True)[:_MOST]

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {
                clean(str(key)): REDACTED if item and _is_secret(key, item) else clean(item)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [clean(item) for item in value]
        if not isinstance(value, str):
            return value
        for secret in secrets:
            value = value.replace(secret, REDACTED)
        return redacted_text(value)

    return dict(clean(tree))


def redacted_text(text: str) -> str:
    """Returns text without what looks like a token, or the logins and signatures of URLs."""
    return _QUERY.sub(r"\1", _LOGIN.sub("", _TOKEN.sub(REDACTED, text)))


def _is_secret(key: object, value: object) -> bool:
    return bool(_SECRET_KEY.search(str(key))) or is_secret(str(key), value)


def _secrets(value: Any) -> Iterator[str]:
    children = value.items() if isinstance(value, dict) else ()
    for key, item in enumerate(value) if isinstance(value, list) else children:
        if _is_secret(key, item) and isinstance(item, str) and len(item) >= _SHORTEST:
            yield item
        yield from _secrets(item)


# From a file to a tree of plain values. Nothing in it is run or interpolated.


Tree = dict[str, Any]

_MAX_BASES = 20


def read_tree(path: Path, repeated: list[str]) -> Tree:
    """Reads a file. Of a key that appears twice the last value holds, and it goes in `repeated`."""
    text = yaml_files.read_text(path)
    tree = _as_json(text, path, repeated)
    if tree is None:
        tree = yaml_files.parse_mapping(text, path, repeated)
    if not tree:
        raise UsageError(f"{path} is empty: it holds no settings.")
    return redacted(tree)


def with_bases(tree: Tree, path: Path, repeated: list[str]) -> Tree:
    """Returns the tree on top of the files that its `base_config` names, as in mindformers."""
    opened: list[Path] = []

    def expand(tree: Tree, chain: list[Path]) -> Tree:
        names, below = tree.get("base_config") or [], Tree()
        for name in names if isinstance(names, list) else [names]:
            base = chain[-1].parent / str(name)
            if not _is_file(base):
                raise UsageError(
                    f"{chain[-1]} builds on {base}, which is not a file. Put it there, or correct "
                    "base_config."
                )
            opened.append(base)
            if any(map(base.samefile, chain)) or len(opened) > _MAX_BASES:
                raise UsageError(
                    f"{path}: base_config leads in a circle, or to over {_MAX_BASES} files."
                )
            below = _merged(below, expand(read_tree(base, repeated), [*chain, base]))
        return _merged(below, tree)

    return expand(tree, [path])


def _is_file(path: Path) -> bool:
    with suppress(OSError):  # A name that is too long.
        return path.is_file()
    return False


def _merged(below: Tree, above: Tree) -> Tree:
    return below | {
        key: _merged(below[key], value)
        if isinstance(value, dict) and isinstance(below.get(key), dict)
        else value
        for key, value in above.items()
    }


def _as_json(text: str, path: Path, repeated: list[str]) -> Tree | None:
    """Parses text as JSON if it is, since YAML would refuse JSON that is indented with tabs."""

    def mapping(pairs: list[tuple[str, Any]]) -> Tree:
        repeated.extend(key for key, n in Counter(key for key, _ in pairs).items() if n > 1)
        return dict(pairs)

    if not text.lstrip().startswith("{"):
        return None
    try:
        tree: Tree = json.loads(text, object_pairs_hook=mapping)
    except (ValueError, RecursionError) as error:
        if path.suffix.lower() != ".json":
            return None
        raise UsageError(f"{path} is not valid JSON: {error}.") from None
    yaml_files.check_size(tree, path)
    return tree


D = TypeVar("D")

_ABSENT = (None, "", "None", "???")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")
_LARGEST = 1e30
_TRUTHS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


class Entry(NamedTuple):
    """One value of a file."""

    key: str
    """The key as the file has it."""
    name: str
    """The name as the table of fields has it."""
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
    """A file's values under the table's names, each read as the type that a rule needs.

    A key that is null, empty or Python's `None` counts as absent.
    """

    def __init__(self, path: Path, entries: Iterable[Entry]) -> None:
        self.path, self.entries = path, list(entries)
        self._given = {e.name: e for e in self.entries if e.value not in _ABSENT}
        self.used: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def is_null(self, name: str) -> bool:
        """Whether a key is null, which turns off some fields whose absence means the default."""
        return name not in self and any(entry.name == name for entry in self.entries)

    def first(self, *names: str) -> str:
        """Returns the first of several spellings that the file has."""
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
        """Reads a number that 0 or -1 turns off."""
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
        """Reads words from a list, or from text with commas or spaces."""
        value = self.raw(name)
        if not isinstance(value, list):
            return re.findall(r"[^\s,()]+", self.text(name, ""))
        if not all(map(_is_one_line, value)):
            self.refuse(name, "write a list of plain values")
        return [str(item) for item in value]

    def options(self, name: str) -> Self:
        """Reads a nested mapping, also if it is written as JSON text."""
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
