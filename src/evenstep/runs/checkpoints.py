"""What a run's checkpoints are called, and where they lie."""

import re
import secrets
import shutil
from pathlib import Path

from evenstep.errors import UsageError

MANIFEST = "manifest.json"
"""A checkpoint's last file to be written or sent, so that a folder with one is whole."""


def name_of(step: int, prefix: str | None = None) -> str:
    return f"{prefix}-step-{step}" if prefix else f"step-{step}"


def saved_in(folder: Path, suffix: str = "") -> dict[int, Path]:
    """By rising step, whatever their prefix."""
    pattern = re.compile(rf"(?!damaged-\d+-step)(?:\w.*-)?step-(0|[1-9][0-9]*){re.escape(suffix)}")
    names = ((pattern.fullmatch(path.name), path) for path in folder.glob("*"))
    return dict(sorted((int(name[1]), path) for name, path in names if name))


def place_checkpoints(link: Path, wanted: str | None) -> None:
    """Makes `link` lead to a folder of its own below `wanted`, and moves there what it holds."""
    if link.is_symlink() and not link.exists():
        raise UsageError(
            f"{link} leads to {link.readlink()}, which is not there. Put it back, or remove the "
            "link to train from the start."
        )
    if wanted is None or (link.is_symlink() and link.readlink().parent == Path(wanted)):
        return
    target = Path(wanted, f"{link.parent.name}-{secrets.token_hex(4)}")
    draft, earlier = link.with_name(".link.partial"), link.with_name(".checkpoints.partial")
    try:
        shutil.copytree(link, target) if link.exists() else target.mkdir(parents=True)
    except OSError as error:
        shutil.rmtree(target, ignore_errors=True)
        raise UsageError(
            f"checkpoint.folder={wanted} cannot be written ({error.strerror or error}). "
            "Choose another place."
        ) from None
    draft.symlink_to(target)
    if link.is_symlink():
        earlier = link.resolve()
    elif link.exists():
        link.rename(earlier)
    draft.replace(link)
    shutil.rmtree(earlier, ignore_errors=True)


def remove_link(link: Path) -> None:
    """With the folder that it leads to."""
    if link.is_symlink():
        shutil.rmtree(link.resolve(), ignore_errors=True)
        link.unlink()
