"""Hugging Face's TrainingArguments of 4.x and 5.x, mixed with the keys of the calling script."""

from collections.abc import Iterator

from evenstep.importers.draft import Draft
from evenstep.importers.huggingface import intervals, layout, optimization, schedule, script
from evenstep.importers.reading import Tree
from evenstep.importers.source import Entry, Source

_SECTIONS = [
    f"{part}_{ending}"
    for part in ("training", "trainer", "model", "data", "script")
    for ending in ("args", "arguments")
]
"""Some scripts keep each of their argument classes under a key of its own."""


def entries(tree: Tree) -> Iterator[Entry]:
    for key, value in tree.items():
        if key in _SECTIONS and isinstance(value, dict):
            yield from (Entry(f"{key}.{name}", name, item) for name, item in value.items())
        else:
            yield Entry(key, key, value)


def convert(source: Source, draft: Draft) -> None:
    script.convert(source, draft)
    optimization.convert(source, draft)
    layout.convert(source, draft)
    intervals.convert(source, draft)
    schedule.convert(source, draft)
