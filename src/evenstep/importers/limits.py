"""Imported values that Evenstep cannot take: capped where a limit is the cause, or else traced."""

import re
from decimal import Decimal
from typing import Any

from pydantic_core import ErrorDetails

from evenstep.config.fields import YEAR
from evenstep.config.validation import mistakes, show
from evenstep.errors import listing
from evenstep.importers.draft import Draft
from evenstep.importers.resolving import complete
from evenstep.importers.source import Source
from evenstep.importers.table import look_up

_SEEDS = ("seed", "train.data_seed")
_TIMES = ("parallel.timeout", "hardware.time")
_SHAPES = re.compile(
    r"model\..*|train\.batch_size|hardware\.(devices|micro_batch_size)"
    r"|parallel\.(tensor|pipeline|context|expert|shard_size)"
)
"""With less of these it would be another experiment."""
_LARGEST_FORMULA_BOUND = 10
"""A bound up to this, as on a decay factor, is the formula's and no limit of Evenstep's."""
_MOST_OF_A_DURATION = 10**18
_MOST_OF_A_SIZE = 999_999
_LONGEST_PROJECT = 128


def cap_to_limits(trainer: str, source: Source, draft: Draft) -> None:
    """Lowers each setting that is beyond a limit, such as a time-out that stands for never."""
    origins: dict[str, str] = {}
    while excess := _find_excess(draft):  # One value may be beyond two limits.
        (key, *inner), most = excess
        origins.setdefault(key, _origin(trainer, source, draft, key) or key)
        *path, last = key, *inner
        node: Any = draft.settings
        for step in path:
            node = node[step]
        node[last] = most
    for key, origin in origins.items():
        draft.differ(f"{origin} is beyond a limit, so it is capped: {key}={show(draft[key])}.")


def with_origins(message: str, trainer: str, source: Source, draft: Draft) -> str:
    """Puts the file's own keys before each line of an error about Evenstep's settings."""
    lines = []
    for line in message.splitlines():
        named = (".".join(word.split(".")[:2]) for word in re.findall(r"[\w.]*\w", line))
        keys = [key for n, key in enumerate(named) if not n or ("." in key and draft[key])]
        origins = (_origin(trainer, source, draft, key) for key in keys)
        origin = listing(dict.fromkeys(filter(None, origins)))
        lines.append(f"{source.path}: {origin}{' gives ' if origin else ''}{line}")
    return "\n".join(lines)


def _find_excess(draft: Draft) -> tuple[tuple[Any, ...], object] | None:
    """Returns the place of a value that is beyond a limit, and the value to put there."""
    for details in mistakes(complete(draft.settings)):
        key, inner = ".".join(map(str, details["loc"][:2])), details["loc"][2:]
        if key in draft.settings and (most := _within_limit(key, details)) is not None:
            return (key, *inner), most
    return None


def _within_limit(key: str, details: ErrorDetails) -> int | float | str | None:
    value, limit = details["input"], details.get("ctx", {}).get("le", 0)
    if key in _SEEDS and isinstance(value, int) and value >= 2**32:
        return value % 2**32  # Not the largest, which would make all such seeds one.
    if key == "wandb.project" and len(value) > _LONGEST_PROJECT:
        return str(value[:_LONGEST_PROJECT])
    if limit > _LARGEST_FORMULA_BOUND and not _SHAPES.fullmatch(key):
        return int(limit)
    if not (quantity := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([A-Za-z%]*)", str(value))):
        return None
    amount, unit = Decimal(quantity[1]), quantity[2]
    if key in _TIMES and amount > YEAR:
        return f"{YEAR // 86400}d"
    if unit in ("K", "M", "G", "T") and amount > _MOST_OF_A_SIZE:
        return f"{_MOST_OF_A_SIZE}{unit}"
    if "duration" in details["msg"]:
        most = _MOST_OF_A_DURATION // (60 if unit == "min" else 1)
        return None if amount <= most else f"{most}{unit}" if unit else most
    return None


def _origin(trainer: str, source: Source, draft: Draft, key: str) -> str:
    """Returns the entries of the file that a setting comes from, as `key=value`."""
    entries = [entry for entry in source.entries if entry.name in source]
    targets = [field.settings if (field := look_up(trainer, e.name)) else () for e in entries]
    pairs = [pair for pair in zip(entries, targets, strict=True) if pair[0].name in source.used]
    mapped = [entry for entry, settings in pairs if key in settings]
    related = [entry for entry, settings in pairs if key.partition(".")[0] in map(_top, settings)]
    equal = [entry for entry in mapped or related if _is_same(entry.value, draft[key])]
    return listing(f"{entry.key}={show(entry.value)}" for entry in equal or mapped or related)


def _top(key: str) -> str:
    return key.partition(".")[0]


def _is_same(given: object, setting: object) -> bool:
    try:
        return float(str(given)) == float(str(setting))
    except ValueError:
        return given == setting
