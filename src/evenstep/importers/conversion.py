"""Converts a file: recognises its trainer, applies the rules, and tells each key's outcome."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evenstep.config.settings import REQUIRED, show
from evenstep.errors import UsageError, closest, listing
from evenstep.importers import cerebras, clika, huggingface, mindformers
from evenstep.importers import cerebras as cerebras_names
from evenstep.importers import mindformers as mindformers_names
from evenstep.importers.draft import (
    Draft,
    cap_to_limits,
    note_batch_norm,
    resolved,
    stated,
    with_origins,
)
from evenstep.importers.source import Entry, Source, Tree, read_tree, redacted_text, with_bases
from evenstep.importers.table import TITLES, Outcome, fields_of, look_up, other_keys_of

_ANYONES = {"seed", "mode", "debug", "project", "batch_size", "shuffle", "dataset", "token"}
"""Keys that say nothing about where a file is from."""


@dataclass(frozen=True)
class Rules:
    """How one trainer's files are recognised, read and converted."""

    entries: Callable[[Tree], Iterable[Entry]]
    convert: Callable[[Source, Draft], None]
    sections: tuple[str, ...] = ()
    """Top-level keys that only this trainer's files have."""


RULES = {
    "huggingface": Rules(huggingface.entries, huggingface.convert),
    "mindformers": Rules(mindformers.entries, mindformers.convert, mindformers_names.SECTIONS),
    "cerebras": Rules(cerebras.entries, cerebras.convert, cerebras_names.SECTIONS),
    "clika": Rules(clika.entries, clika.convert, clika.SECTIONS),
}


def recognise(tree: Tree) -> str | None:
    """Returns a file's trainer, by its sections or else most of its keys. A tie is Hugging Face."""
    if cerebras_names.is_trainer_tree(tree):
        return "cerebras"
    if "base_config" in tree:
        return "mindformers"
    for trainer, rules in RULES.items():
        if any(isinstance(tree.get(section), dict) for section in rules.sections):
            return trainer
    names = {entry.name for entry in huggingface.entries(tree)} - _ANYONES
    flat = ("huggingface", "mindformers")
    known = {t: names & (fields_of(t).keys() | other_keys_of(t).keys()) for t in flat}
    best = max(flat, key=lambda trainer: len(known[trainer]))
    return best if known[best] else None


_MOST_GUESSES = 100
"""A guess at a misspelt key takes a millisecond, and a file may have thousands of keys."""


@dataclass(frozen=True)
class KeyOutcome:
    """What became of one key of a file."""

    name: str
    outcome: Outcome
    note: str


def outcomes(trainer: str, source: Source, draft: Draft) -> list[KeyOutcome]:
    guesses = len(source.entries) <= _MOST_GUESSES
    return [
        KeyOutcome(entry.key, *_judge(trainer, entry, source, draft, guesses))
        for entry in source.entries
    ]


def _judge(
    trainer: str, entry: Entry, source: Source, draft: Draft, guesses: bool
) -> tuple[Outcome, str]:
    name, field = entry.name, look_up(trainer, entry.name)
    if name in draft.lost:
        return Outcome.NOT_APPLICABLE, draft.remarks[name]
    if not field:
        guess = closest(name, fields_of(trainer)) if guesses else None
        hint = f" Did you mean {guess}?" if guess else ""
        return Outcome.UNKNOWN, f"It is none of the trainer's fields, and is left out.{hint}"
    if field.outcome is not Outcome.MAPPED:
        return field.outcome, field.note
    if name in draft.remarks:
        return field.outcome, draft.remarks[name]
    is_carried = name in source.used and draft[field.settings[0]] != REQUIRED
    if not is_carried and name not in fields_of(trainer):
        return Outcome.NOT_APPLICABLE, "It has no counterpart in this experiment."
    values = [f"{key}={show(draft[key])}" for key in field.settings if key in draft.settings]
    result = " ".join(values) or f"With this file it sets nothing; see {listing(field.settings)}"
    return field.outcome, f"{result}. {field.note}".strip()


_RANDOMNESS = (
    "The same seed draws other numbers here, so the data order, new weights and dropout differ."
)


@dataclass(frozen=True)
class Imported:
    """The result of an import: the experiment, and what the user has to know about it."""

    path: Path
    trainer: str
    settings: dict[str, Any]
    """What the experiment file states, by dotted key."""
    config: Tree
    """All settings, nested as in config.yaml."""
    fields: list[KeyOutcome]
    required: dict[str, str]
    assumptions: list[str]
    differences: list[str]
    uploads: dict[str, str]


def import_file(path: Path, trainer: str | None = None, devices: int | None = None) -> Imported:
    """Reads a file, applies its trainer's rules, validates the result, and judges each key."""
    try:
        return _import(path, trainer, devices)
    except UsageError as error:  # A parser may quote the text that it stumbled on.
        raise UsageError(redacted_text(str(error))) from None


def _import(path: Path, trainer: str | None, devices: int | None) -> Imported:
    repeated: list[str] = []
    tree = read_tree(path, repeated)
    if not (trainer := trainer or recognise(tree)):
        raise UsageError(
            f"{path} is not recognised as a file of {listing(TITLES[name] for name in RULES)}. "
            "If it is one, say which with --from."
        )
    if trainer == "mindformers":
        tree = with_bases(tree, path, repeated)
    source, draft = Source(path, RULES[trainer].entries(tree)), Draft(devices)
    if not any(look_up(trainer, entry.name) for entry in source.entries):
        raise UsageError(f"{path} has none of the settings of {TITLES[trainer]}.")
    RULES[trainer].convert(source, draft)
    cap_to_limits(trainer, source, draft)
    note_batch_norm(draft)
    settings = stated(draft)
    try:
        config = resolved(settings)
    except UsageError as error:
        raise UsageError(with_origins(str(error), trainer, source, draft)) from None
    fields = outcomes(trainer, source, draft)
    if repeated:
        keys = redacted_text(listing(dict.fromkeys(repeated)))
        draft.assume(f"Of keys that appear twice, the last value holds: {keys}.")
    if unknown := [field.name for field in fields if field.outcome is Outcome.UNKNOWN]:
        draft.differ(f"Whatever these unknown keys do is not done: {listing(unknown)}.")
    draft.differ(_RANDOMNESS)
    notes = (draft.required, draft.assumptions, draft.differences, draft.uploads)
    return Imported(path, trainer, settings, config, fields, *notes)
