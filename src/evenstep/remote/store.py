"""A folder in an fsspec store, and downloads from it into the cache.

Only a worker process opens a `Store`. Transfers go in blocks, each of which reports progress.
"""

import json
import posixpath
import re
from collections.abc import Callable, Collection
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, BinaryIO

from evenstep.cache import cached
from evenstep.config.fields import is_url
from evenstep.config.sections import Init
from evenstep.config.settings import Settings
from evenstep.errors import UsageError, needs
from evenstep.remote.contents import checkpoint_of, resumable
from evenstep.runs.checkpoints import MANIFEST
from evenstep.runs.folder import RunFolder
from evenstep.worker import WorkerError, WorkerProcess, keep_alive

_BLOCK_BYTES = 16 * 2**20
_MOST_BLOCKS = 9000
"""S3 takes 10,000 for one file."""
_RUN = RunFolder(Path())
_SAMPLES = f"{_RUN.preprocessing.name}/samples.json"
_IN_A_RUN = re.compile(r"(.+://.+)/(checkpoints/[^/]+|model\.safetensors)/?")
_WAIT_SECONDS = 24 * 3600
"""Another rank or job may be downloading the same, under its own time limit."""


class Store:
    """A folder in an fsspec store, whose files are named relative to it."""

    def __init__(self, url: str) -> None:
        if url.startswith(("s3://", "s3a://")):
            needs("s3fs", "remote", "S3")
        fsspec = needs("fsspec", "remote", "A URL")
        self._system, self._root = fsspec.url_to_fs(url)
        self._system.invalidate_cache()
        keep_alive()

    @property
    def local_path(self) -> Path | None:
        """Returns the folder's path, if the store is this machine's file system."""
        return Path(self._root) if getattr(self._system, "local_file", False) else None

    def is_file(self) -> bool:
        return bool(self._system.info(self._root)["type"] == "file")

    def listing(self) -> dict[str, dict[str, Any]]:
        """Returns what the store knows of each file below this folder, such as its `size`."""
        found = self._system.find(self._root, detail=True)
        keep_alive()
        return {posixpath.relpath(path, self._root): info for path, info in found.items()}

    def children(self) -> list[str]:
        """Returns the names of the files and folders directly in this folder."""
        return [posixpath.basename(p.rstrip("/")) for p in self._system.ls(self._root, False)]

    def version(self, name: str = "") -> str:
        """Returns a value that changes when the file does."""
        keep_alive()
        return str(self._system.ukey(self._path(name)))

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self._system.cat_file(self._path(name)))
        except FileNotFoundError:
            return None

    def download(self, name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        source = self._system.open(self._path(name), "rb", block_size=_BLOCK_BYTES)
        with source, target.open("wb") as file:
            while block := source.read(_BLOCK_BYTES):
                file.write(block)
                keep_alive()

    def write(self, name: str, source: BinaryIO, size: int) -> None:
        path, block_bytes = self._path(name), max(_BLOCK_BYTES, size // _MOST_BLOCKS)
        # Object stores have no folders, and asking for one would create a mistyped bucket.
        if not self._system.async_impl:
            self._system.makedirs(posixpath.dirname(path), exist_ok=True)
        with self._system.open(path, "wb", block_size=block_bytes) as file:
            while size and (block := source.read(min(size, block_bytes))):
                file.write(block)
                size -= len(block)
                keep_alive()
        keep_alive()

    def replace(self, name: str, source: BinaryIO, size: int) -> None:
        """Writes a file so that an interruption leaves its old content or the new."""
        draft = f"{name}.partial"
        self.write(draft, source, size)
        keep_alive(size / _BLOCK_BYTES)
        self._system.mv(self._path(draft), self._path(name))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._system.rm_file(self._path(name))
        if not self._system.async_impl and "/" in name:
            with suppress(OSError):  # It is not empty yet.
                self._system.rmdir(posixpath.dirname(self._path(name)))
        keep_alive()

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else str(self._root)


def inside(folder: Path, name: str) -> Path:
    """Returns `folder / name`, and refuses a name from a store that leads outside of `folder`."""
    if name.startswith("/") or ".." in name.split("/"):
        raise UsageError(f"it names a file outside of the run: {name}")
    return folder / name


# `init.path` as a URL.


def local_path(init: Init) -> Path:
    """Returns `init.path` on this machine. A URL is downloaded once for each content."""
    assert init.path
    if not is_url(init.path):
        return Path(init.path)
    with closing(WorkerProcess()) as worker:
        try:
            return Path(worker.call(_fetch, init.path, needs_checkpoint=init.load != ("model",)))
        except WorkerError as error:
            raise UsageError(
                f"init.path={init.path} cannot be read: {error}. Check the URL, the network and "
                "the credentials in the environment."
            ) from None


def is_available(init: Init) -> bool:
    try:
        return local_path(init).exists()
    except UsageError:
        return False


def _fetch(url: str, needs_checkpoint: bool) -> str:
    """Downloads what `init.path` needs of `url`, and returns its path in the cache."""
    store, part = Store(url), ""
    names = [""] if store.is_file() else _needed(store, needs_checkpoint)
    if not names:
        raise UsageError("it is no run that has saved, no checkpoint and no weights file")
    # What the run was trained on decides the meaning of its classes, and what may be held out.
    if match := _IN_A_RUN.fullmatch(url):
        with suppress(Exception):  # A server may offer the one file and no listing.
            run = Store(match[1])
            if run.read(_SAMPLES) and (described := _descriptions(run.listing())):
                store, part = run, match[2]
                names = [f"{part}/{name}".rstrip("/") for name in names] + described
    return str(_download(store, url, names) / part)


def _needed(store: Store, needs_checkpoint: bool) -> list[str]:
    """Returns the files to download of a checkpoint, or of a run and its result's weights."""
    names = list(store.listing())
    if MANIFEST in names:
        return names
    checkpoints = resumable(names)
    if _RUN.weights.name in names and not (needs_checkpoint and checkpoints):
        return [file.name for file in _RUN.all_weights if file.name in names] + _descriptions(names)
    step = max(checkpoints, default=0)
    with suppress(ValueError):  # Under early stopping, the run's result is its best checkpoint.
        step = json.loads(store.read(_RUN.result.name) or b"").get("weights_step") or step
    chosen = [n for n in names if step in checkpoints and checkpoint_of(n) == checkpoints[step]]
    return chosen and chosen + _descriptions(names)


def _descriptions(names: Collection[str]) -> list[str]:
    """Returns the files that say what a run's weights mean, and what they were trained on."""
    described = (_RUN.result.name, _RUN.config.name, _RUN.preprocessing.name)
    return [name for name in names if name.partition("/")[0] in described]


def _download(store: Store, url: str, names: list[str]) -> Path:
    """Returns a folder in the cache with these files of the store."""
    own_name = posixpath.basename(url)

    def download(folder: Path) -> None:
        keep_alive()
        try:
            for name in names:
                store.download(name, inside(inside(folder, f"from-{own_name}"), name))
        except OSError as error:  # Or else the cache would be blamed.
            raise UsageError(f"{type(error).__name__}: {error}") from None

    key = [url, {name: store.version(name) for name in names}]
    keep_alive(_WAIT_SECONDS)
    return cached("origins", key, download)[0] / f"from-{own_name}"


# Looking up the copies of runs.


class Copies:
    """Looks up the copies below `checkpoint.copy_to`, so that a new run does not take one's id.

    Each experiment's copies are listed once.
    """

    def __init__(self) -> None:
        self._ids: dict[str, set[str]] = {}

    def description_of(self, settings: Settings, run_id: str) -> RunFolder | None:
        """Returns a local folder with the record of the copy's inputs, if there is a copy."""
        if not settings.checkpoint.copy_to:
            return None
        url = f"{settings.checkpoint.copy_to}/{settings.name}"
        if url not in self._ids:
            self._ids[url] = set(_ask(_children, url) or ())
        path = run_id in self._ids[url] and _ask(_describe, f"{url}/{run_id}")
        return RunFolder(Path(path)) if path else None


def _ask(function: Callable[[str], Any], url: str) -> Any:
    # A store that does not answer is reported when the run starts.
    with closing(WorkerProcess()) as worker, suppress(WorkerError):
        return worker.call(function, url)
    return None


def _children(url: str) -> list[str]:
    return Store(url).children()


def _describe(url: str) -> str:
    """Returns a folder in the cache with the files that say what a copy's run has read."""
    store = Store(url)
    there = store.listing()
    names = [_RUN.inputs.name] if _RUN.inputs.name in there else _descriptions(there)
    return str(_download(store, url, names))
