"""An import goes: read, recognise, apply the trainer's rules, validate, and judge each key."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evenstep.errors import UsageError, listing
from evenstep.importers.draft import Draft
from evenstep.importers.limits import cap_to_limits, with_origins
from evenstep.importers.outcomes import KeyOutcome, outcomes
from evenstep.importers.reading import Tree, read_tree, with_bases
from evenstep.importers.redaction import redacted_text
from evenstep.importers.resolving import resolved, stated
from evenstep.importers.source import Source
from evenstep.importers.table import TITLES, Outcome, look_up
from evenstep.importers.trainers import RULES, recognise

_RANDOMNESS = (
    "The same seed draws other numbers here, so the data order, new weights and dropout differ."
)


@dataclass(frozen=True)
class Imported:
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
