"""A folder for each job of a sweep, also where several are one experiment on different layouts."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from evenstep.config import yaml_files
from evenstep.config.job import Job, key_of
from evenstep.errors import UsageError
from evenstep.runs.claim import raise_objections, unused_sibling
from evenstep.runs.folder import RunFolder
from evenstep.sweep.grid import Choice


def assign_folders(jobs: Mapping[Choice, Job]) -> dict[Choice, RunFolder]:
    """Of jobs with the very same settings, only the first gets one."""
    twins: dict[Path, dict[str, Choice]] = {}
    for choice, job in jobs.items():
        assert job.submission
        path = Path(job.submission.folder)
        stored = json.dumps(job.settings.stored(), sort_keys=True)
        twins.setdefault(path, {}).setdefault(stored, choice)
    variants_in = cache(_layout_variants)
    folders: dict[Choice, RunFolder] = {}
    for path, sharing in twins.items():
        variants = variants_in(path.parent).get(path.name, [])
        folders |= _share_out(path, variants, {choice: jobs[choice] for choice in sharing.values()})
    return {choice: _checked(folders[choice], jobs[choice]) for choice in jobs if choice in folders}


def _share_out(
    path: Path, variants: list[Path], jobs: dict[Choice, Job]
) -> dict[Choice, RunFolder]:
    """A job goes back to a folder that ran its layout, whichever sweep that was part of."""
    if len(jobs) > 1 and any(job.settings.run_dir for job in jobs.values()):
        raise UsageError(
            f"run_dir={path} is one run's folder, and {len(jobs)} jobs would share it. "
            "Set root instead."
        )
    common = set.intersection(*map(set, jobs))
    existing = [RunFolder(p) for p in (path, *variants) if RunFolder(p).config.exists()]
    folders = {}
    for choice, job in jobs.items():
        own = [text for text in choice if text not in common]
        keys = [key_of(text) for text in own or job.arguments if own or "hardware" in key_of(text)]
        can_move = keys and not job.settings.run_dir and (own or not path.exists())
        found = next((f for f in existing if can_move and _agrees(f, job, keys)), None)
        folders[choice] = found or RunFolder(path.with_name(path.name + _suffix(own)))
        existing = [folder for folder in existing if folder != folders[choice]]
    return folders


def _layout_variants(parent: Path) -> dict[str, list[Path]]:
    """By run id. The siblings that `fresh` makes end in a number, and are not among them."""
    variants: dict[str, list[Path]] = {}
    for path in sorted(parent.glob("*-*")):
        if not path.name.rpartition("-")[2].isdecimal():
            variants.setdefault(path.name.partition("-")[0], []).append(path)
    return variants


def _agrees(folder: RunFolder, job: Job, keys: Sequence[str]) -> bool:
    try:
        theirs = yaml_files.read_mapping(folder.config)
    except UsageError:
        return False
    ours = job.settings.stored()
    return all(_value(theirs, key) == _value(ours, key) is not None for key in keys)


def _value(tree: Any, key: str) -> Any:
    for name in key.split("."):
        tree = tree.get(name) if isinstance(tree, dict) else None
    return tree.get("name") if isinstance(tree, dict) else tree


def _checked(folder: RunFolder, job: Job) -> RunFolder:
    assert job.submission
    folder = unused_sibling(folder) if job.settings.fresh else folder
    if folder.contents() and folder.owner() != job.submission.run_id:
        raise UsageError(f"{folder.shown()} does not hold the run that it is named after. Move it.")
    if not job.settings.checkpoint.copy_to:  # Otherwise the job looks for the run there first.
        raise_objections(job.objections, folder)
    return folder


def _suffix(overrides: list[str]) -> str:
    text = ",".join(override.lstrip("+").removeprefix("hardware.") for override in overrides)
    if not re.fullmatch(r"[\w.,=-]{0,80}", text):
        text = "layout=" + hashlib.sha256(text.encode()).hexdigest()[:8]
    # Not `=`, which would have to be quoted in run_dir=... and init.path=...
    return text and "-" + text.replace("=", "_").replace(",", "-")
