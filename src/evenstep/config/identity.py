"""The run id: a hash of everything that decides the result, and of nothing else."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from evenstep.config.credentials import reveal_arguments, shareable
from evenstep.config.fields import AddedLater, Section, Unhashed
from evenstep.config.settings import Settings, show


@dataclass(frozen=True)
class Fingerprints:
    """What decides the result without being a setting."""

    data: str
    code: str | None = None
    """The source of the user's own targets."""
    init: str | None = None
    """The content of `init.path`."""
    model: str | None = None
    """The weights of a pretrained model."""


def run_id(settings: Settings, fingerprints: Fingerprints) -> str:
    return hash_of(deciding_settings(settings), fingerprints)


def settings_id(settings: Settings) -> str:
    """Returns the hash that runs share if they differ only in their code, data or other inputs."""
    return hash_of(deciding_settings(settings))


def hash_of(deciding: dict[str, Any], fingerprints: Fingerprints | None = None) -> str:
    given = vars(fingerprints) if fingerprints else {}
    known = {name: value for name, value in given.items() if value}
    # Without fingerprints it tells the settings alone, which stay the same when a key is replaced.
    deciding = reveal_arguments(deciding) if fingerprints else deciding
    text = json.dumps([deciding, known], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def deciding_settings(settings: Settings) -> dict[str, Any]:
    deciding = hashed_values(settings)
    if settings.validation_steers:
        deciding["eval"]["every"] = str(settings.eval.every)
        deciding["eval"] |= {"after": str(settings.eval.after)} if settings.eval.after else {}
    return deciding


def hashed_values(section: Section, with_legacy: bool = False) -> dict[str, Any]:
    values = section.model_dump(mode="json")
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        is_legacy = not with_legacy and AddedLater(values.get(name)) in field.metadata
        if Unhashed in field.metadata or is_legacy:
            del values[name]
        elif isinstance(value, Section):
            values[name] = hashed_values(value, with_legacy)
        elif isinstance(value, tuple) and value and isinstance(value[0], Section):
            values[name] = [hashed_values(item, with_legacy) for item in value]
    return values


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """One phrase for each value that two trees of settings disagree on."""
    return _differences(shareable(old, like=new), shareable(new), "")


def _differences(old: dict[str, Any], new: dict[str, Any], prefix: str) -> list[str]:
    found = []
    for key in dict.fromkeys([*old, *new]):
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            found += _differences(before, after, f"{prefix}{key}.")
        elif before != after:
            found.append(f"{prefix}{key} was {show(before)} and is now {show(after)}")
    return found
