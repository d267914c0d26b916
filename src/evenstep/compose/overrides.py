"""Parses overrides, writes them, and applies them to a plain tree of settings.

The grammar is Hydra's, with two amendments: text needs no quotes, and ranges are exact.
"""

import copy
import difflib
import functools
import itertools
import math
import random
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Override, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException

from evenstep.compose.hydra_internals import function_names, make_parser
from evenstep.config.settings import REQUIRED
from evenstep.config.yaml_files import MAX_DEPTH
from evenstep.errors import UsageError

MAX_LENGTH = 20_000


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Override:
    """Parses an override. Its `input_line` has the quotes that plain Hydra needs."""
    _check_size(text)
    with suppress(HydraException, ValueError):
        return _parser().parse_overrides([text])[0]
    _check_size(quoted := with_quotes(text))
    if key := re.match(r"[+~]*([\w.]*[^\W\0-\x7f][\w.]*)(?==|$)", text):
        # Hydra has no quotes for a key, and reads only ASCII there.
        stand_in = re.sub(r"[^\0-\x7f]", "_", key[0]) + quoted[key.end() :]
        return replace(parse(stand_in), key_or_group=key[1], input_line=quoted)
    try:
        return _parser().parse_overrides([quoted])[0]
    except (HydraException, ValueError) as error:
        reason = next((line for line in str(error).splitlines() if "evaluating" in line), None)
        raise UsageError(
            f"{text}: {reason or 'this is not of the form key=value'}. Write lists as [1,2], and "
            "quote text that looks like a list or a function twice, as in \"key='f(a, b)'\"."
        ) from None


@functools.cache
def _parser() -> OverridesParser:
    return make_parser(before_sort=_range_as_list)


def _check_size(text: str) -> None:
    """Refuses a long or deeply nested override, since Hydra's parser is slow and recurses."""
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
    """Returns the text after the `=` that parses to `value`."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{spell(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(spell, value))}]"
    if not isinstance(value, str):
        return "null" if value is None else repr(value).lower()
    if re.fullmatch(r"[\w./%*+-]+", value, re.ASCII) and parse(f"key={value}").value() == value:
        return value
    return QuotedString(value, Quote.single).with_quotes()


# Applying overrides


def apply(tree: dict[str, Any], override: Override) -> None:
    """Sets or deletes a key of the tree.

    Plain Hydra wants a `+` exactly where no file has the key. Here the schema judges keys.
    """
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
    """Merges as OmegaConf does: mappings key by key, and anything else by replacement."""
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


# Exact ranges


_MOST_SORTED = 100_000


def range_length(sweep: RangeSweep) -> int:
    start, stop, step = _as_written(sweep)
    return max(0, math.ceil((stop - start) / step)) if step else 0


def range_values(sweep: RangeSweep) -> Iterator[int | float]:
    """Yields a range's values as decimal arithmetic gives them: 0.1 + 2 × 0.1 is 0.3."""
    start, _, step = _as_written(sweep)
    is_whole = all(isinstance(number, int) for number in (sweep.start, sweep.stop, sweep.step))
    length = range_length(sweep)
    for index in random.sample(range(length), length) if sweep.shuffle else range(length):
        yield (int if is_whole else float)(start + index * step)


def _as_written(sweep: RangeSweep) -> list[Fraction]:
    try:
        return [Fraction(repr(number)) for number in (sweep.start, sweep.stop, sweep.step)]
    except ValueError:
        raise ValueError("the range has no end. Give finite numbers") from None


def _range_as_list(value: Any) -> Any:
    """Lists a range's values for `sort`. Hydra would swap its ends, which gives other values."""
    if not isinstance(value, RangeSweep):
        return value
    if range_length(value) > _MOST_SORTED:
        raise ValueError(f"a sorted range has at most {_MOST_SORTED:,} values")
    return ChoiceSweep(tags=value.tags, list=list(range_values(value)))


# Text without quotes


_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_ESCAPE = r"\\([][\\(){}:=, \t])"
_KEYWORD = r"\s*(?:value|sweep|list|reverse|start|stop|step|end|include|exclude)\s*="
_QUOTED = r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+\""""
_TOKEN = re.compile(rf"(?:^|(?<=[(\[{{,:=]))\s*+(?:{_QUOTED})(?=\s*+(?:[]),}}]|$))|\\.|.", re.S)
"""A quoted value, an escape or a character. A quote within a word is an apostrophe."""
_PLAIN = re.compile(rf"(?:{_ESCAPE}|\$\{{[^{{}}]+\}}|[\w/\\+.$%*@?|: \t-])*+", re.ASCII)
"""What Hydra reads without quotes."""


def with_quotes(override: str) -> str:
    """Returns the override with quotes round each text that Hydra would not read without them.

    What looks like a slip in Hydra's own grammar is left as it is, for Hydra to refuse.
    """
    key, equals, value = override.partition("=")
    return key + equals + _quote_each(value, depth=0)


def _quote_each(text: str, depth: int, label: str = "") -> str:
    """Quotes the elements of a comma-separated text. Each may begin with the pattern `label`."""
    elements = _split(text)
    if elements is None or depth > MAX_DEPTH:
        return text
    parts = (re.fullmatch(rf"((?:{label})?)(.*)", element, re.S) for element in elements)
    return ",".join(part[1] + _quote(part[2].strip(" \t"), depth) for part in parts if part)


def _quote(element: str, depth: int) -> str:
    if _PLAIN.fullmatch(element) or element[0] in "'\"=":
        return element
    group = re.fullmatch(r"([\w-]*\s*\(|\[|\{)(.*)([])}])", element, re.S | re.ASCII)
    if group and (inner := _split(group[2])) is not None:
        opener, content, closer = group.groups()
        name, functions = opener[:-1].strip(), function_names(_parser())
        if closer != ")" or name in functions:
            label = {"]": "", "}": "[^:]*:", ")": _KEYWORD}[closer]
            return opener + _quote_each(content, depth + 1, label) + closer
        if len(inner) > 1 or difflib.get_close_matches(name, functions, cutoff=0.8):
            return element  # A tuple or an unknown function, unlike `weight(kg)`.
    if re.search(r"\s[+~]*[A-Za-z_][\w.]*=", element):
        return element  # Two overrides in one argument.
    return QuotedString(re.sub(_ESCAPE, r"\1", element), Quote.single).with_quotes()


def _split(text: str) -> list[str] | None:
    """Splits at the commas outside of brackets and quotes. None if the brackets do not match."""
    elements, expected = [""], []
    for token in (match[0] for match in _TOKEN.finditer(text)):
        if token in _CLOSERS:
            expected.append(_CLOSERS[token])
        elif token in _CLOSERS.values() and (not expected or expected.pop() != token):
            return None
        if token == "," and not expected:
            elements.append("")
        else:
            elements[-1] += token
    return None if expected else elements
