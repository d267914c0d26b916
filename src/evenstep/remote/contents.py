"""The files of a run that leave the machine, by their names relative to its folder."""

import re
from collections.abc import Iterable
from pathlib import Path

from evenstep.runs.checkpoints import MANIFEST, NAME, all_saved_in, prefixes_of, saved_in
from evenstep.runs.folder import RunFolder, files_in

_IN_CHECKPOINT = re.compile(rf"(?P<whole>checkpoints/{NAME.pattern})(?P<rest>/.+|\.partial)?")


def checkpoint_files(folder: RunFolder) -> dict[str, Path]:
    """Returns the files of the run's checkpoints, and nothing else that lies beside them."""
    found: dict[str, Path] = {}
    for path in all_saved_in(folder.checkpoints):
        found |= files_in(path, f"{folder.checkpoints.name}/{path.name}")
    return found


def is_saved_by(folder: RunFolder, name: str) -> bool:
    """Whether `name` is in a checkpoint with a prefix that the run has used."""
    match, prefixes = _IN_CHECKPOINT.fullmatch(name), prefixes_of(folder.checkpoints)
    return bool(match and (prefixes is None or match["prefix"] in prefixes))


def checkpoint_of(name: str) -> str | None:
    """Returns the folder or file directly in `checkpoints/` that `name` belongs to."""
    match = _IN_CHECKPOINT.fullmatch(name)
    return match["whole"] if match else None


def resumable(names: Iterable[str]) -> dict[int, str]:
    """Returns the whole checkpoints among the files, by step."""
    matches = filter(None, map(_IN_CHECKPOINT.fullmatch, names))
    return {int(m["step"]): m["whole"] for m in matches if m["rest"] == f"/{MANIFEST}"}


def local_checkpoints(folder: RunFolder) -> dict[int, Path]:
    """Returns the whole checkpoints in the run's folder, by step."""
    found = saved_in(folder.checkpoints).items()
    return {step: path for step, path in found if (path / MANIFEST).exists()}
