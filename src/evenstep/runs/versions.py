"""Runs with the same settings and other code or inputs, of which one is current."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from evenstep.config.identity import settings_id
from evenstep.config.settings import Settings
from evenstep.errors import UsageError
from evenstep.runs.folder import RunFolder
from evenstep.runs.result import Result

_SOURCES = {
    "data": ("path", "val_path", "test_path", "tokenizer"),
    "init": ("path",),
    "model": ("pretrained",),
}
"""The settings that the run id leaves out, since it has the content that they name."""


@dataclass
class Version:
    """A run in a folder that is named after its id. One in a `run_dir` stands for itself."""

    folder: RunFolder
    result: Result

    @staticmethod
    def all_of(runs: Iterable[tuple[RunFolder, Result | None]]) -> list["Version"]:
        named = ((f, r) for f, r in runs if re.match(r"[0-9a-f]{12}(-|$)", f.path.name))
        return [Version(folder, result) for folder, result in named if result]

    @property
    def requested(self) -> str:
        """When a command last asked for this run rather than for another version."""
        return self.result.requested or (self.result.legs[-1].started if self.result.legs else "")

    @cached_property
    def settings(self) -> Settings | None:
        with suppress(UsageError):
            return self.folder.read_settings()
        return None

    def reads_from(self, settings: Settings | None, workdir: str | None) -> bool:
        """Whether its settings name the same files. A run on other files replaces no run."""
        if not self.settings or not settings:
            return False
        both = (self.settings, self.result.workdir), (settings, workdir)
        absolute = [_sources_of(given, None) for given, _ in both]
        return absolute[0] == absolute[1] or _sources_of(*both[0]) == _sources_of(*both[1])


def successors(runs: Iterable[tuple[RunFolder, Result | None]]) -> dict[RunFolder, RunFolder]:
    """Returns, for each superseded run, the current one that has its settings."""
    by_parent = defaultdict[Any, list[Version]](list)
    for version in Version.all_of(runs):
        by_parent[version.folder.path.parent].append(version)
    groups = defaultdict[Any, list[Version]](list)
    for parent, versions in by_parent.items():
        if len({(v.result.fingerprints, v.result.is_revision) for v in versions}) > 1:
            for v in versions:
                identifier = v.result.settings_id
                with suppress(UsageError):  # The settings may refer to a secret that is not set.
                    identifier = identifier or (settings_id(v.settings) if v.settings else None)
                groups[parent, identifier or v.folder].append(v)
    found = {}
    for versions in groups.values():
        current: list[Version] = []
        for v in sorted(versions, key=lambda v: (v.requested, v.folder.path), reverse=True):
            newer = next((other for other in current if _are_versions(v, other)), None)
            if newer is None:
                current.append(v)
            elif newer.result.run_id != v.result.run_id:
                found[v.folder] = newer.folder
    return found


def _are_versions(one: Version, other: Version) -> bool:
    return one.result.run_id == other.result.run_id or one.reads_from(
        other.settings, other.result.workdir
    )


def _sources_of(settings: Settings, workdir: str | None) -> list[str]:
    sources = (
        getattr(getattr(settings, section), key, None)
        for section, keys in _SOURCES.items()
        for key in keys
    )
    return [str(source).removeprefix(f"{workdir}{os.sep}") for source in sources]
