"""Overrides in Hydra's grammar, and what they do to a plain tree of settings."""

import copy
import functools
import itertools
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from evenstep.compose.grammar import parser, with_quotes
from evenstep.config.settings import REQUIRED
from evenstep.config.yaml_files import MAX_DEPTH
from evenstep.errors import UsageError

MAX_LENGTH = 20_000


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Override:
    """Parses an override. Its `input_line` has the quotes that stock Hydra needs."""
    _check_size(text)
    with suppress(HydraException, ValueError):
        return parser().parse_overrides([text])[0]
    _check_size(quoted := with_quotes(text))
    if key := re.match(r"[+~]*([\w.]*[^\W\0-\x7f][\w.]*)(?==|$)", text):
        # Hydra has no quotes for a key, and reads only ASCII there.
        stand_in = re.sub(r"[^\0-\x7f]", "_", key[0]) + quoted[key.end() :]
        return replace(parse(stand_in), key_or_group=key[1], input_line=quoted)
    try:
        return parser().parse_overrides([quoted])[0]
    except (HydraException, ValueError) as error:
        reason = next((line for line in str(error).splitlines() if "evaluating" in line), None)
        raise UsageError(
            f"{text}: {reason or 'this is not of the form key=value'}. Write lists as [1,2], and "
            "quote text that looks like a list or a function twice, as in \"key='f(a, b)'\"."
        ) from None


def _check_size(text: str) -> None:
    """Hydra's parser is slow, and recurses."""
    if len(text) > MAX_LENGTH:
        raise UsageError(
            f"{text[:40]}...: an override has at most {MAX_LENGTH:,} characters. "
            "Put the value in an experiment file."
        )
    key, _, value = text.partition("=")
    brackets = re.findall(r"[][{}()]", re.sub(r"'[^']*'|\"[^\"]*\"", "", value))
    depths = itertools.accumulate(
        (1 if b in "[{(" else -1 for b in brackets), initial=key.count(".")
    )
    if max(depths) > MAX_DEPTH:
        raise UsageError(f"{text[:40]}...: settings nest at most {MAX_DEPTH} levels deep.")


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
