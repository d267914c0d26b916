"""From a plain tree of values to `Settings`, or to a message that names each mistake."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from evenstep.config.fields import BadSettingError, Section
from evenstep.config.settings import GROUPS, SECTIONS, Settings, kind_of
from evenstep.errors import UsageError, closest, listing, without_credentials

S = TypeVar("S", bound=Section)

_NUMBER = r"\s*(?:[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|None)\s*"
_PYTHON_TUPLE = re.compile(rf"\((?:{_NUMBER},)+(?:{_NUMBER}|\s*)\)")
_EXAMPLES = {"batch_size": "64", "duration": "3epochs", "_target_": "my_module.MyClass"}
_FAMILIAR_NAMES = {
    "learning_rate": "optimizer.lr",
    "warmup_steps": "scheduler.warmup",
    "min_lr": "scheduler.end_lr",
    "max_grad_norm": "train.clip_norm",
    "num_workers": "hardware.workers",
    **dict.fromkeys(("epochs", "max_epochs", "steps", "max_steps"), "train.duration"),
}


def validate(tree: Mapping[str, Any]) -> Settings:
    return validate_as(Settings, _with_all_sections(tree))


def mistakes(tree: Mapping[str, Any]) -> list[ErrorDetails]:
    """Returns what `validate` would refuse, for a caller that can mend some of it."""
    try:
        Settings.model_validate(_with_all_sections(tree))
    except ValidationError as error:
        return error.errors()
    return []


def validate_as(schema: type[S], tree: Mapping[str, Any]) -> S:
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        messages = [text for details in error.errors() for text in _explain(details, tree)]
        raise UsageError("\n".join(dict.fromkeys(messages))) from None


def default_values(tree: Mapping[str, Any]) -> dict[str, Any]:
    """The default of every setting that the kinds chosen in `tree` have."""
    sections = dict(SECTIONS)
    for group, kinds in GROUPS.items():
        if (kind := kind_of(group, tree.get(group))) in kinds:
            sections[group] = kinds[str(kind)]
    return Settings.defaults() | {name: section.defaults() for name, section in sections.items()}


def show(value: object) -> str:
    """A value as it is written on the command line."""
    text = (
        value if isinstance(value, str) else json.dumps(value, default=str, separators=(",", ":"))
    )
    text = without_credentials(text)
    return text if len(text) <= 80 else f"{text[:77]}..."


def _with_all_sections(tree: Mapping[str, Any]) -> dict[str, Any]:
    tree = {**dict.fromkeys(GROUPS), **_as_they_look(tree)}
    return tree | {section: {} for section in SECTIONS if tree.get(section) is None}


def _as_they_look(value: Any) -> Any:
    """YAML reads Python's `None` and `(0.9, 0.99)` as text, which is never what was meant."""
    if isinstance(value, Mapping):
        return {key: _as_they_look(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_they_look(item) for item in value]
    if value == "None":
        return None
    if isinstance(value, str) and _PYTHON_TUPLE.fullmatch(value):
        return [_number(item.strip()) for item in value[1:-1].split(",") if item.strip()]
    return value


def _number(text: str) -> int | float | None:
    is_whole = re.fullmatch(r"[+-]?[0-9]{1,100}", text)
    return None if text == "None" else int(text) if is_whole else float(text)


def _explain(details: ErrorDetails, tree: Mapping[str, Any]) -> Iterator[str]:
    path = [str(part) for part in details["loc"]]
    key, value, context = ".".join(path), details["input"], details.get("ctx", {})
    cause = context.get("error")
    if details["type"] == "unknown_keys":
        for name, given in context["unknown"].items():
            hint = _suggest(path, name, context["known"], tree)
            yield f"{'.'.join([*path, name])}={show(given)}: there is no such setting. {hint}"
    elif details["type"] == "missing" and not path[-1].isdigit():
        yield f"{key} is missing. Set it, as in {key}={_EXAMPLES.get(path[-1], 'VALUE')}."
    elif details["type"] == "missing":
        yield f"{'.'.join(path[:-1])}={show(value)}: this needs two values, as in [0.9,0.99]."
    elif isinstance(cause, BadSettingError):
        reason = _sentence(str(cause))
        yield f"{'.'.join([*path, cause.key])}={show(cause.value)}: {reason}"
    elif key in GROUPS and value is None:
        yield f"{key} is missing: {cause}. Or start from +experiment=digits."
    elif details["type"] == "model_type":
        yield f"{key}={show(value)}: this is a section. Set its keys, as in {key}.KEY=VALUE."
    else:
        yield f"{key}={show(value)}: {_sentence(str(cause or _reword(details['msg'])))}"


def _reword(message: str) -> str:
    message = message.replace("Input should", "this must").replace("a valid ", "a ")
    message = message.replace("a integer", "a whole number").replace("a boolean", "true or false")
    message = message.replace("a tuple", "a list, such as [0.9,0.99]")
    return re.sub(r", (unable to|got a) .*", "", message)


def _sentence(text: str) -> str:
    return text if text.endswith((".", "?")) else f"{text}."


def _suggest(path: list[str], name: str, known: list[str], tree: Mapping[str, Any]) -> str:
    prefix = "".join(f"{part}." for part in path)
    group = ".".join(path)
    kinds = GROUPS.get(group, {})
    if owners := [kind for kind, section in kinds.items() if name in section.setting_names()]:
        chosen = kind_of(group, tree[group])
        return f"{group}={chosen} does not take it. Remove it, or choose from: {listing(owners)}."
    everywhere = [*SECTIONS.items(), *((g, s) for g in GROUPS for s in GROUPS[g].values())]
    homes = (f"{where}.{name}" for where, section in everywhere if name in section.setting_names())
    near = closest(name, known)
    elsewhere = _FAMILIAR_NAMES.get(name) or next(homes, None) or (name == "seed" and name)
    guess = elsewhere or (near and prefix + near)
    keys = listing(key for key in known if key != "name")
    there = f"{prefix[:-1] or 'The top level'} has: {keys}." if keys else ""
    return f"Did you mean {guess}? {there}" if guess else there or "Remove it."
