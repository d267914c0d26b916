"""Two amendments to Hydra's override grammar: text needs no quotes, and ranges are exact."""

import difflib
import functools
import math
import random
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from hydra._internal.grammar import grammar_functions
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Quote, QuotedString, RangeSweep

from evenstep.config.yaml_files import MAX_DEPTH

_MOST_SORTED = 100_000

_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_ESCAPE = r"\\([][\\(){}:=, \t])"
_KEYWORD = r"\s*(?:value|sweep|list|reverse|start|stop|step|end|include|exclude)\s*="
_QUOTED = r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+\""""
_PIECE = re.compile(rf"(?:^|(?<=[(\[{{,:=]))\s*+(?:{_QUOTED})(?=\s*+(?:[]),}}]|$))|\\.|.", re.S)
"""A quoted value, an escape or a character. A quote within a word is an apostrophe."""
_PLAIN = re.compile(rf"(?:{_ESCAPE}|\$\{{[^{{}}]+\}}|[\w/\\+.$%*@?|: \t-])*+", re.ASCII)
"""What Hydra reads without quotes."""


@functools.cache
def parser() -> OverridesParser:
    created = OverridesParser.create()
    created.functions.functions["sort"] = _sort
    return created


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


def _sort(*values: Any, **options: Any) -> Any:
    """Hydra sorts a range by swapping its ends, which gives other values."""

    def listed(value: Any) -> Any:
        if not isinstance(value, RangeSweep):
            return value
        if range_length(value) > _MOST_SORTED:
            raise ValueError(f"a sorted range has at most {_MOST_SORTED:,} values")
        return ChoiceSweep(tags=value.tags, list=list(range_values(value)))

    return grammar_functions.sort(
        *map(listed, values), **{name: listed(value) for name, value in options.items()}
    )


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
        name, functions = opener[:-1].strip(), parser().functions.functions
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
    for piece in (match[0] for match in _PIECE.finditer(text)):
        if piece in _CLOSERS:
            expected.append(_CLOSERS[piece])
        elif piece in _CLOSERS.values() and (not expected or expected.pop() != piece):
            return None
        if piece == "," and not expected:
            elements.append("")
        else:
            elements[-1] += piece
    return None if expected else elements
