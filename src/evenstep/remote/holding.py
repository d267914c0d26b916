"""Hard links that keep a checkpoint for the Hub after the run has pruned it."""

import os
import shutil
from pathlib import Path

from evenstep.runs.checkpoints import link_or_copy
from evenstep.runs.folder import RunFolder

_ENDING = ".held"


def hold(checkpoint: Path) -> Path:
    link = checkpoint.with_name(f".{checkpoint.name}{_ENDING}")
    if not link.exists():
        draft = link.with_name(f"{link.name}-{os.getpid()}")
        try:
            shutil.copytree(checkpoint, draft, copy_function=link_or_copy, dirs_exist_ok=True)
            draft.rename(link)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return link


def held(folder: RunFolder) -> dict[str, Path]:
    """By the checkpoint's own name."""
    links = sorted(folder.checkpoints.glob(f".*{_ENDING}"))
    return {link.name[1:].removesuffix(_ENDING): link for link in links}


def release(link: Path) -> None:
    # Renamed first, so that a kill cannot leave half a checkpoint to be pushed.
    shutil.rmtree(link.rename(link.with_name(f"{link.name}.partial")), ignore_errors=True)
