"""What became of each key of a file."""

from dataclasses import dataclass

from evenstep.config.settings import REQUIRED
from evenstep.config.validation import show
from evenstep.errors import closest, listing
from evenstep.importers.draft import Draft
from evenstep.importers.source import Entry, Source
from evenstep.importers.table import Outcome, fields_of, look_up

_MOST_GUESSES = 100
"""A guess at a misspelt key takes a millisecond, and a file may have thousands of keys."""


@dataclass(frozen=True)
class KeyOutcome:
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
