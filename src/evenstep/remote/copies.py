"""A run's copy in `checkpoint.copy_to`: its index, uploading to it, and restoring from it.

`upload`, `restore` and `exists` run in a worker process, while the run may go on saving and
pruning. An upload counts once it has written the index, copy.json.
"""

import hashlib
import io
import json
import os
import resource
import shutil
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from evenstep.errors import UsageError
from evenstep.remote.contents import (
    checkpoint_files,
    checkpoint_of,
    is_saved_by,
    local_checkpoints,
    resumable,
)
from evenstep.remote.store import Store, inside
from evenstep.runs.checkpoints import MANIFEST, adopt, all_saved_in
from evenstep.runs.files import sync
from evenstep.runs.folder import RunFolder, files_in
from evenstep.runs.media import media_files
from evenstep.runs.result import check_format
from evenstep.worker import keep_alive

FORMAT = 1
INDEX = "copy.json"
_PROBE = "probe.partial"
_SNAPSHOT_ATTEMPTS = 20


@dataclass
class CopyIndex:
    """The content of copy.json: the files that make up a run's copy."""

    is_final: bool = False
    """Whether the run has nothing left to do."""
    files: dict[str, tuple[int, str]] = field(default_factory=dict)
    """The size of each, and a stamp that changes with its content."""

    @property
    def step(self) -> int:
        """Returns the step of the newest checkpoint, or −1."""
        return max(resumable(self.files), default=-1)

    @classmethod
    def read(cls, store: Store) -> Self:
        """Reads the index, without the files that the store has lost.

        If the index is missing or damaged, the store's listing stands in for it.
        """
        text, listing = store.read(INDEX), store.listing()
        if text is not None and INDEX not in listing:  # fsspec may swallow the error.
            raise UsageError("its files cannot be listed")
        sizes = {name: info["size"] for name, info in listing.items()}
        try:
            tree = json.loads(text or b"")
            check_format(Path(INDEX), tree["format"], FORMAT)
            listed = {name: (size, stamp) for name, (size, stamp) in tree["files"].items()}
            is_final = bool(tree["is_final"])
        except (ValueError, KeyError, TypeError, AttributeError):
            whole = resumable(sizes).values()
            names = [n for n in sizes if checkpoint_of(n) in (None, *whole) and n != INDEX]
            return cls(False, {n: (sizes[n], "") for n in names if not n.endswith(".partial")})
        changed = {name for name, (size, _) in listed.items() if sizes.get(name) != size}
        broken = set(map(checkpoint_of, changed)) - {None}
        # The record and the log may be ahead of the index, if an upload was cut short.
        files = {
            name: (sizes[name], "") if name in changed else entry
            for name, entry in listed.items()
            if name in sizes and checkpoint_of(name) not in broken
        }
        return cls(is_final and len(files) == len(listed), files)

    def stamp(self, name: str) -> str:
        """Returns a file's stamp, which is empty if the file is missing or damaged."""
        return self.files.get(name, (0, ""))[1]

    def write(self, store: Store) -> None:
        text = json.dumps({"format": FORMAT, **asdict(self)}, indent=1).encode()
        store.replace(INDEX, io.BytesIO(text), len(text))


def is_copy(folder: RunFolder) -> bool:
    """Whether a local folder is a run's copy, in which nothing has been trained."""
    return (folder.path / INDEX).exists() and not folder.lock.exists()


def check_destination(store: Store, folder: RunFolder) -> None:
    """Refuses to treat the folder in which a run trains as a copy."""
    if not (path := store.local_path):
        return
    is_own = path.resolve() == folder.path.resolve()
    if is_own or (RunFolder(path).lock.exists() and not (path / INDEX).exists()):
        whose = "this run's own folder" if is_own else "another run's folder, and no copy"
        raise UsageError(f"{path} is {whose}. Choose a checkpoint.copy_to outside of the runs")


# Uploading.


class _Opened(NamedTuple):
    """A file to upload, and its size when it was opened."""

    file: BinaryIO
    size: int


def upload(url: str, path: str) -> None:
    """Updates the copy: adds the new files, then the index, and only then removes the old ones."""
    store, folder = Store(url), RunFolder(Path(path))
    check_destination(store, folder)
    before = CopyIndex.read(store)
    is_final = folder.final_result() is not None
    with ExitStack() as cleanup:
        opened = _snapshot(folder, cleanup)
        local = CopyIndex(is_final, {n: (o.size, _stamp(n, opened)) for n, o in opened.items()})
        _check_replaceable(before, local, folder.weights.name)
        kept = _irreplaceable(before, local)
        after = CopyIndex(is_final, {n: e for n, e in local.files.items() if not _is_in(n, kept)})
        for name, entry in after.files.items():
            if before.files.get(name) != entry:
                is_new_part = checkpoint_of(name) and name not in before.files
                (store.write if is_new_part else store.replace)(name, *opened[name])
    after.files |= {name: entry for name, entry in before.files.items() if _is_in(name, kept)}
    if after != before:
        after.write(store)
    obsolete = [n for n in store.listing() if n not in after.files and is_saved_by(folder, n)]
    dropped = before.files.keys() - after.files.keys()  # Logged by an attempt that was killed.
    obsolete += [name for name in dropped if name.startswith(f"{folder.media.name}/")]
    for name in sorted(obsolete, key=lambda name: not name.endswith(MANIFEST)):
        store.remove(name)


def _check_replaceable(before: CopyIndex, local: CopyIndex, weights: str) -> None:
    """Refuses to overwrite a copy that holds work which this folder lacks."""
    if not local.is_final and (before.is_final or before.step > local.step):
        raise UsageError(f"it is at step {before.step:,}, ahead of this folder, and is kept")
    if before.is_final and before.stamp(weights) not in ("", local.stamp(weights)):
        raise UsageError(
            "it holds a finished run with other weights, and is kept. Choose another name or "
            "checkpoint.copy_to"
        )


def _irreplaceable(before: CopyIndex, local: CopyIndex) -> list[str]:
    """Returns the copy's newest checkpoint, if it must stay because no later one is sent."""
    newest = resumable(before.files).get(before.step)
    return [newest] if newest and before.step >= local.step else []


def _is_in(name: str, checkpoints: list[str]) -> bool:
    return checkpoint_of(name) in checkpoints


def _snapshot(folder: RunFolder, cleanup: ExitStack) -> dict[str, _Opened]:
    """Opens the run's files, which can then be read even if pruned, in the order of sending."""
    with suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for _ in range(_SNAPSHOT_ATTEMPTS - 1):
        with suppress(FileNotFoundError):
            return _open_all(folder, cleanup)
        cleanup.close()
    return _open_all(folder, cleanup)


def _open_all(folder: RunFolder, cleanup: ExitStack) -> dict[str, _Opened]:
    def opened(files: dict[str, Path]) -> dict[str, _Opened]:
        handles = {name: cleanup.enter_context(path.open("rb")) for name, path in files.items()}
        return {name: _Opened(f, os.fstat(f.fileno()).st_size) for name, f in handles.items()}

    # Opened from last to first: the result says no more than the checkpoints hold, and those no
    # more than the record.
    result = opened({folder.result.name: folder.result} if folder.result.exists() else {})
    checkpoints = opened(checkpoint_files(folder))
    rest = opened({f"{folder.media.name}/{file.name}": file for file in media_files(folder)})
    for path in folder.contents():
        if path not in (folder.result, folder.checkpoints):
            rest |= opened(files_in(path, path.name))
    return rest | checkpoints | result


def _stamp(name: str, opened: dict[str, _Opened]) -> str:
    """Returns a checksum that changes with a file's content.

    A checkpoint's manifest stands for all of it, and a file of older weights never changes.
    """
    if checkpoint := checkpoint_of(name):
        name = f"{checkpoint}/{MANIFEST}"
    if name not in opened:
        return ""
    (file, left), digest = opened[name], hashlib.sha256()
    while left and (block := file.read(min(left, 2**26))):
        digest.update(block)
        left -= len(block)
        keep_alive()
    file.seek(0)
    return digest.hexdigest()


# Restoring.


def exists(url: str, path: str) -> bool:
    """Whether there is a copy at `url`. Fails if the store cannot be written."""
    return bool(_read_writable(Store(url), RunFolder(Path(path))).files)


def restore(url: str, path: str) -> int | None:
    """Fills the run's folder from its copy, and returns the step, or None if it is not behind."""
    store, folder = Store(url), RunFolder(Path(path))
    index = _read_writable(store, folder)
    if not index.is_final and index.step <= max(local_checkpoints(folder), default=-1):
        return None
    draft = RunFolder(folder.path / ".copy.partial")
    try:
        for name in index.files:
            store.download(name, inside(draft.path, name))
            sync(draft.path / name)
        # Onto another disk, if the run's checkpoints are there.
        keep_alive(
            sum(size for name, (size, _) in index.files.items() if checkpoint_of(name)) / 2**23
        )
        _move_in(draft, folder)
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)
    return max(index.step, 0)


def _read_writable(store: Store, folder: RunFolder) -> CopyIndex:
    """Reads the index, and tries a write, which alone tells a missing bucket from no copy."""
    check_destination(store, folder)
    index = CopyIndex.read(store)
    if not index.files:
        store.write(_PROBE, io.BytesIO(b"?"), 1)
        store.remove(_PROBE)
    return index


def _move_in(draft: RunFolder, folder: RunFolder) -> None:
    """Moves a download into the run's folder, in an order that a kill may cut short.

    The record goes before the checkpoints, and the result last.
    """
    for path in media_files(draft):
        folder.media.mkdir(exist_ok=True)
        _replace(folder.media / path.name, path)
    for path in draft.contents():
        if path == draft.log:
            _extend(folder.log, path.read_bytes())
        elif path == draft.inspection:  # The folder may have profiles that the copy lacks.
            shutil.copytree(path, folder.inspection, dirs_exist_ok=True)
        elif path not in (draft.checkpoints, draft.result):
            _replace(folder.path / path.name, path)
    checkpoints = all_saved_in(draft.checkpoints)
    adopt(folder.checkpoints, [checkpoint.name for checkpoint in checkpoints])
    for checkpoint in checkpoints:
        folder.checkpoints.mkdir(exist_ok=True)
        _replace(folder.checkpoints / checkpoint.name, checkpoint)
    if draft.result.exists():
        draft.result.replace(folder.result)


def _replace(target: Path, source: Path) -> None:
    beside = target.with_name(f".{target.name}.partial")
    shutil.rmtree(beside, ignore_errors=True)
    shutil.move(source, beside)
    shutil.rmtree(target, ignore_errors=True)
    beside.replace(target)


def _extend(log: Path, text: bytes) -> None:
    """Appends to the log what it lacks of `text`. A queued job has the file open already."""
    with log.open("ab") as file:
        file.write(text.removeprefix(log.read_bytes()))
