"""Write docs/trainers.md from the importers' table. A test checks that the page is up to date."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from evenstep.importers.table import TITLES, Field, Outcome, fields_of, other_keys_of

PAGE = Path(__file__).resolve().parents[1] / "docs/trainers.md"

_INTRODUCTION = """\
# Other trainers' fields

What becomes of each field of five trainers. `scripts/trainers_reference.py` writes this page from
the table that [`evenstep import`](importing.md) uses. A **mapped** field goes to the settings that
are named. For an **automatic** one, Evenstep does the job without a setting. One that is
**not applicable** has no counterpart, for the reason that is given.
"""
_COLUMNS = (Outcome.MAPPED, Outcome.AUTOMATIC, Outcome.NOT_APPLICABLE)


def page() -> str:
    lines = [_INTRODUCTION, "| Trainer | Fields | Mapped | Automatic | Not applicable |"]
    lines.append("|---|--:|--:|--:|--:|")
    for trainer, title in TITLES.items():
        counts = Counter(field.outcome for field in fields_of(trainer).values())
        numbers = " | ".join(map(str, [counts.total(), *(counts[column] for column in _COLUMNS)]))
        lines.append(f"| [{title}](#{title.lower().replace(' ', '-')}) | {numbers} |")
    for trainer, title in TITLES.items():
        lines += [f"\n## {title}\n", *_table("Field", fields_of(trainer))]
        if others := other_keys_of(trainer):
            lines += ["\nOther keys that its files have:\n", *_table("Key", others)]
    return "\n".join(lines) + "\n"


def _table(heading: str, fields: dict[str, Field]) -> Iterator[str]:
    yield f"| {heading} | Outcome | Settings | Note |\n|---|---|---|---|"
    alike: dict[Field, list[str]] = {}
    for name, field in fields.items():
        alike.setdefault(field, []).append(name)
    for field, names in alike.items():
        outcome = field.outcome.replace("_", " ")
        yield f"| {_code(*names)} | {outcome} | {_code(*field.settings)} | {field.note} |"


def _code(*names: str) -> str:
    return ", ".join(f"`{name}`" for name in names)


if __name__ == "__main__":
    PAGE.write_text(page())
