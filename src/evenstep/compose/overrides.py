"""Overrides in Hydra's grammar, and what they do to a plain tree of settings."""

import copy
import functools
import re
from collections.abc import Mapping
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from evenstep.errors import UsageError

REQUIRED = "???"


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Override:
    try:
        return _parser().parse_overrides([text])[0]
    except HydraException as error:
        reason = str(error).partition("\n")[0] if "while evaluating" in str(error) else None
        raise UsageError(
            f"{text}: {reason or 'this is not of the form key=value'}. Write lists as [1,2], and "
            "quote text with special characters twice, as in \"key='a (b)'\"."
        ) from None


@functools.cache
def _parser() -> OverridesParser:
    return OverridesParser.create()


def spell(value: object) -> str:
    """The text after the `=` that parses to `value`."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{spell(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(spell, value))}]"
    if not isinstance(value, str):
        return "null" if value is None else repr(value).lower()
    if re.fullmatch(r"[\w./%*+-]+", value, re.ASCII) and parse(f"key={value}").value() == value:
        return value
    return QuotedString(value, Quote.single).with_quotes()


def apply(tree: dict[str, Any], override: Override) -> None:
    """Stock Hydra wants a `+` exactly where no file has the key. Here the schema judges keys."""
    if override.is_sweep_override():
        raise UsageError(
            f"{override.input_line} has several values. Add -m to run each, write a list as "
            "[1,2], or quote text twice, as in \"key='a,b'\"."
        )
    *parents, last = re.sub(r"\[(\w+)\]", r".\1", override.key_or_group).split(".")
    node: Any = tree
    for name in parents:
        key = _key_in(node, name, override)
        if not isinstance(_get(node, key), dict | list):
            node[key] = {}
        node = node[key]
    key = _key_in(node, last, override)
    if not override.is_delete():
        node[key] = merged(_get(node, key), override.value())
    elif isinstance(node, list) or key in node:
        del node[key]
    else:
        raise UsageError(f"{override.input_line}: no file sets this, so there is none to remove.")


def merged(base: Any, update: Any) -> Any:
    """As OmegaConf merges: mappings key by key, and anything else by replacement."""
    if isinstance(base, Mapping) and isinstance(update, Mapping):
        return {**base, **{key: merged(base.get(key), value) for key, value in update.items()}}
    return base if update == REQUIRED and base is not None else copy.deepcopy(update)


def _get(node: Any, key: Any) -> Any:
    return node[key] if isinstance(node, list) else node.get(key)


def _key_in(node: Any, name: str, override: Override) -> Any:
    if not isinstance(node, list):
        return name
    if not name.isdigit() or int(name) >= len(node):
        raise UsageError(
            f"{override.input_line}: the list has {len(node)} entries, counted from 0, and no "
            f"{name}. Give the whole list."
        )
    return int(name)
