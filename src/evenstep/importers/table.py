"""The table of what becomes of each trainer's fields.

`fields.tsv` has all fields of their settings classes. `other_keys.tsv` has what their files hold
besides, such as the model, where a name may be a pattern and the first match counts.
"""

import csv
from dataclasses import dataclass
from enum import StrEnum
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

TITLES = {
    "huggingface": "Hugging Face",
    "mindformers": "mindformers",
    "cerebras": "Cerebras Model Zoo",
    "clika": "CLIKA",
    "optexp": "optexp",
}


class Outcome(StrEnum):
    """What an import does with a field."""

    MAPPED = "mapped"
    AUTOMATIC = "automatic"
    NOT_APPLICABLE = "not_applicable"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Field:
    """One row of the table: a field's outcome, the settings that it maps to, and a note."""

    outcome: Outcome
    settings: tuple[str, ...]
    """Where a mapped field goes. A group stands for its choice."""
    note: str


def fields_of(trainer: str) -> dict[str, Field]:
    return _read("fields.tsv")[trainer]


def other_keys_of(trainer: str) -> dict[str, Field]:
    return _read("other_keys.tsv")[trainer]


def look_up(trainer: str, name: str) -> Field | None:
    others = other_keys_of(trainer)
    matches = (field for pattern, field in others.items() if fnmatchcase(name, pattern))
    return fields_of(trainer).get(name) or others.get(name) or next(matches, None)


@cache
def _read(file: str) -> dict[str, dict[str, Field]]:
    table: dict[str, dict[str, Field]] = {trainer: {} for trainer in TITLES}
    lines = Path(__file__).with_name(file).read_text(encoding="utf-8").splitlines()
    for row in csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE, restval=""):
        field = Field(Outcome(row["outcome"]), tuple(row["settings"].split()), row["note"])
        table[row["trainer"]] |= dict.fromkeys(row["names"].split(), field)
    return table
