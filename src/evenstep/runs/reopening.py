"""Coming back to a run in order to use its weights."""

import sys
from pathlib import Path
from typing import NamedTuple

from evenstep.errors import UsageError
from evenstep.runs.checkpoints import name_of, saved_in
from evenstep.runs.folder import RunFolder
from evenstep.runs.result import Result


class Reopened(NamedTuple):
    folder: RunFolder
    result: Result | None
    source: Path
    """Of the weights: the folder itself, or a checkpoint in it."""


def reopen(path: Path, best: bool) -> Reopened:
    """The user's modules become importable from where the run was started, too."""
    path = path.absolute()
    folder = next(
        (RunFolder(p) for p in (path, *path.parents[:2]) if RunFolder(p).config.is_file()), None
    )
    if folder is None or not path.exists():
        raise UsageError(
            f"{path} is not a run folder or one of its checkpoints. Name a folder with a "
            "config.yaml, such as runs/<experiment>/<run id>."
        )
    result = folder.read_result()
    if best:
        if not result or not result.best:
            raise UsageError(f"--best: {folder.shown()} has not been validated. Leave it out.")
        best_path = saved_in(folder.checkpoints).get(step := result.best.step)
        path = best_path or folder.checkpoints / name_of(step)
    if result and result.workdir:
        sys.path.append(result.workdir)
    return Reopened(folder, result, path)
