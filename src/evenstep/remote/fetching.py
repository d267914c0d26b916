"""Errands that download part of a run: what `init.path` needs, or what describes it."""

import json
import posixpath
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from evenstep.cache import cached
from evenstep.errors import UsageError
from evenstep.remote.contents import checkpoint_of, resumable
from evenstep.remote.errands import Alive
from evenstep.remote.store import Store, inside
from evenstep.runs.checkpoints import MANIFEST
from evenstep.runs.folder import RunFolder

_RUN = RunFolder(Path())
_SAMPLES = f"{_RUN.preprocessing.name}/samples.json"
_IN_A_RUN = re.compile(r"(.+://.+)/(checkpoints/[^/]+|model\.safetensors)/?")
_TURN_SECONDS = 24 * 3600
"""Another rank or job may be downloading the same, under its own time limit."""


def fetch(alive: Alive, url: str, needs_checkpoint: bool) -> str:
    """The path in the cache."""
    store, part = Store(url, alive), ""
    names = [""] if store.is_file() else _needed(store, needs_checkpoint)
    if not names:
        raise UsageError("it is no run that has saved, no checkpoint and no weights file")
    # What the run was trained on decides the meaning of its classes, and what may be held out.
    if match := _IN_A_RUN.fullmatch(url):
        with suppress(Exception):  # A server may offer the one file and no listing.
            run = Store(match[1], alive)
            if run.read(_SAMPLES) and (described := _descriptions(run.listing())):
                store, part = run, match[2]
                names = [f"{part}/{name}".rstrip("/") for name in names] + described
    return str(_cached(alive, store, url, names) / part)


def children(alive: Alive, url: str) -> list[str]:
    return Store(url, alive).children()


def describe(alive: Alive, url: str) -> str:
    """Returns a folder in the cache with the files that say what a copy's run has read."""
    store = Store(url, alive)
    there = store.listing()
    names = [_RUN.inputs.name] if _RUN.inputs.name in there else _descriptions(there)
    return str(_cached(alive, store, url, names))


def _cached(alive: Alive, store: Store, url: str, names: list[str]) -> Path:
    own_name = posixpath.basename(url)

    def download(folder: Path) -> None:
        alive(0)
        try:
            for name in names:
                store.download(name, inside(inside(folder, f"from-{own_name}"), name))
        except OSError as error:  # Or else the cache would be blamed.
            raise UsageError(f"{type(error).__name__}: {error}") from None

    key = [url, {name: store.version(name) for name in names}]
    alive(_TURN_SECONDS)
    return cached("origins", key, download)[0] / f"from-{own_name}"


def _needed(store: Store, needs_checkpoint: bool) -> list[str]:
    names = list(store.listing())
    if MANIFEST in names:
        return names
    checkpoints = resumable(names)
    if _RUN.weights.name in names and not (needs_checkpoint and checkpoints):
        return [_RUN.weights.name, *_descriptions(names)]
    step = max(checkpoints, default=0)
    with suppress(ValueError):  # Under early stopping, the run's result is its best checkpoint.
        step = json.loads(store.read(_RUN.result.name) or b"").get("weights_step") or step
    chosen = [n for n in names if step in checkpoints and checkpoint_of(n) == checkpoints[step]]
    return chosen and chosen + _descriptions(names)


def _descriptions(names: Collection[str]) -> list[str]:
    """Returns the files that say what a run's weights mean, and what they were trained on."""
    described = (_RUN.result.name, _RUN.config.name, _RUN.preprocessing.name)
    return [name for name in names if name.partition("/")[0] in described]
