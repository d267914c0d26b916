"""Writes an import's experiment file and its report."""

import json
import re
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from evenstep.config import yaml_files
from evenstep.config.settings import CHOOSABLE, REQUIRED, Settings
from evenstep.importers.conversion import Imported
from evenstep.importers.draft import file_name
from evenstep.importers.table import TITLES, Outcome

HEADER = "# @package _global_\n# Imported from "

_WIDTH = 100


def experiment_text(imported: Imported) -> str:
    settings = imported.settings
    lines = [f"{HEADER}{file_name(imported.path.name)}, a file of {TITLES[imported.trainer]}."]
    lines.append("defaults:")
    for group in (group for group in CHOOSABLE if group in settings):
        lines += _setting(f"- override /{group}", group, imported, "  ")
    lines.append("")
    for section in Settings.setting_names():
        keys = [key for key in settings if key.startswith(f"{section}.")]
        if keys:
            lines.append(f"{section}:")
        elif section in settings and section not in CHOOSABLE:
            lines += _setting(section, section, imported, "")
        for key in keys:
            lines += _setting(key.partition(".")[2], key, imported, "  ")
    return "\n".join(lines) + "\n"


def _setting(label: str, key: str, imported: Imported, indent: str) -> Iterator[str]:
    value = imported.settings[key]
    if why := imported.required.get(key):
        yield from (f"{indent}# {line}" for line in textwrap.wrap(f"Required. {why}", _WIDTH - 4))
    if isinstance(value, list) and value and isinstance(value[0], dict):
        yield f"{indent}{label}:"
        yield from (f"{indent}  - {_written(item)}" for item in value)
    else:
        yield f"{indent}{label}: {_written(value)}"


def _written(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_written, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {_written(item)}' for key, item in value.items())}}}"
    if value == REQUIRED:
        return REQUIRED
    if isinstance(value, str):
        # Hydra would resolve ${oc.env:SECRET}, and what a stranger's file says must stay text.
        value = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
        if not re.fullmatch(r"[\w./][\w./%@+-]*", value):
            return json.dumps(value, ensure_ascii=False)
    return yaml_files.dump({"": value}).partition(": ")[2].rstrip()


_HEADINGS = {
    Outcome.MAPPED: "Mapped",
    Outcome.AUTOMATIC: "Automatic",
    Outcome.NOT_APPLICABLE: "Not applicable",
    Outcome.UNKNOWN: "Unknown",
}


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
    """Returns the report as text. What needs attention comes last, where a terminal shows it."""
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
