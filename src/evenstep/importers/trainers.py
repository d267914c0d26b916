"""The trainers that have files, and which of them a file is for."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from evenstep.importers import cerebras, clika, huggingface, mindformers
from evenstep.importers.cerebras import names as cerebras_names
from evenstep.importers.draft import Draft
from evenstep.importers.mindformers import names as mindformers_names
from evenstep.importers.reading import Tree
from evenstep.importers.source import Entry, Source
from evenstep.importers.table import fields_of, other_keys_of

_ANYONES = {"seed", "mode", "debug", "project", "batch_size", "shuffle", "dataset", "token"}
"""Keys that say nothing about where a file is from."""


@dataclass(frozen=True)
class Rules:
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
    """By its sections, or else by whose names most of its keys have. A tie is Hugging Face."""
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
