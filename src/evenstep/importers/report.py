"""An import's report, for people and for scripts."""

import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from evenstep.importers.conversion import Imported
from evenstep.importers.table import TITLES, Outcome

_HEADINGS = {
    Outcome.MAPPED: "Mapped",
    Outcome.AUTOMATIC: "Automatic",
    Outcome.NOT_APPLICABLE: "Not applicable",
    Outcome.UNKNOWN: "Unknown",
}
_WIDTH = 100


def as_json(imported: Imported) -> dict[str, Any]:
    return {
        "config": imported.config,
        "fields": [asdict(field) for field in imported.fields],
        "trainer": imported.trainer,
        "required": imported.required,
        "assumptions": imported.assumptions,
        "differences": imported.differences,
        "uploads": imported.uploads,
    }


def in_words(imported: Imported) -> str:
    """What needs attention comes last, where a terminal still shows it."""
    lines = [f"{imported.path} is a file of {TITLES[imported.trainer]}."]
    for outcome, heading in _HEADINGS.items():
        by_note: dict[str, list[str]] = {}
        for field in (field for field in imported.fields if field.outcome is outcome):
            by_note.setdefault(field.note, []).append(field.name)
        lines += _part(heading, (f"{', '.join(keys)}: {note}" for note, keys in by_note.items()))
    lines += _part("Assumed", imported.assumptions)
    lines += _part("Where results will differ", imported.differences)
    lines += _part("Uploads", imported.uploads.values())
    lines += _part("Still required", (f"{key}: {why}" for key, why in imported.required.items()))
    return "\n".join(lines)


def _part(heading: str, items: Iterable[str]) -> Iterator[str]:
    for index, item in enumerate(items):
        if not index:
            yield f"\n{heading}"
        shown = "".join(letter if letter.isprintable() else " " for letter in item)
        yield from textwrap.wrap(
            shown.replace("`", ""),
            _WIDTH,
            initial_indent="  ",
            subsequent_indent="      ",
            break_long_words=False,
            break_on_hyphens=False,
        )
