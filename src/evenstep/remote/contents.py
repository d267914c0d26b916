"""The files of a run that leave the machine, by their names relative to its folder."""

import re
from collections.abc import Iterable
from pathlib import Path

from evenstep.runs.checkpoints import MANIFEST, saved_in
from evenstep.runs.folder import RunFolder

_IN_CHECKPOINT = re.compile(r"(checkpoints/(?!\.|damaged-[0-9]+-)[^/]*step-([0-9]+)[^/]*)(/.+)?")


def files_in(path: Path, name: str) -> dict[str, Path]:
    """A file, or all below a folder. `name` is what `path` itself is called."""
    if not path.is_dir():
        return {name: path}
    found: dict[str, Path] = {}
    for child in sorted(path.iterdir(), key=lambda child: (child.name == MANIFEST, child.name)):
        if not child.name.startswith(".") and not re.match(r"damaged-[0-9]+-", child.name):
            found |= files_in(child, f"{name}/{child.name}".lstrip("/"))
    return found


def checkpoint_files(folder: RunFolder) -> dict[str, Path]:
    path = folder.checkpoints
    return files_in(path, path.name) if path.is_dir() else {}


def checkpoint_of(name: str) -> str | None:
    """The folder or file directly in `checkpoints/` that `name` belongs to."""
    match = _IN_CHECKPOINT.fullmatch(name)
    return match[1] if match else None


def resumable(names: Iterable[str]) -> dict[int, str]:
    """The whole checkpoints among the files, by step."""
    matches = filter(None, map(_IN_CHECKPOINT.fullmatch, names))
    return {int(match[2]): match[1] for match in matches if match[3] == f"/{MANIFEST}"}


def local_checkpoints(folder: RunFolder) -> dict[int, Path]:
    found = saved_in(folder.checkpoints).items()
    return {step: path for step, path in found if (path / MANIFEST).exists()}
