"""Errand: brings a run's copy up to date, while the run goes on saving and pruning."""

import hashlib
import os
import resource
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from evenstep.errors import UsageError
from evenstep.remote.contents import (
    checkpoint_files,
    checkpoint_of,
    files_in,
    is_saved_by,
    resumable,
)
from evenstep.remote.errands import Alive
from evenstep.remote.index import Index, check_destination
from evenstep.remote.store import Store
from evenstep.runs.checkpoints import MANIFEST
from evenstep.runs.folder import RunFolder

_SNAPSHOT_ATTEMPTS = 20


class _Opened(NamedTuple):
    file: BinaryIO
    size: int


def upload(alive: Alive, url: str, path: str) -> None:
    """Adds the new files, then the index, and only then removes the old ones."""
    store, folder = Store(url, alive), RunFolder(Path(path))
    check_destination(store, folder)
    before = Index.read(store)
    is_final = folder.final_result() is not None
    with ExitStack() as cleanup:
        opened = _snapshot(folder, cleanup)
        local = Index(is_final, {n: (o.size, _stamp(n, opened, alive)) for n, o in opened.items()})
        _check_replaceable(before, local, folder.weights.name)
        kept = _irreplaceable(before, local)
        after = Index(is_final, {n: e for n, e in local.files.items() if not _is_in(n, kept)})
        for name, entry in after.files.items():
            if before.files.get(name) != entry:
                is_new_part = checkpoint_of(name) and name not in before.files
                (store.write if is_new_part else store.replace)(name, *opened[name])
    after.files |= {name: entry for name, entry in before.files.items() if _is_in(name, kept)}
    if after != before:
        after.write(store)
    obsolete = [n for n in store.listing() if n not in after.files and is_saved_by(folder, n)]
    for name in sorted(obsolete, key=lambda name: not name.endswith(MANIFEST)):
        store.remove(name)


def _check_replaceable(before: Index, local: Index, weights: str) -> None:
    """Refuses to overwrite a copy that holds work which this folder lacks."""
    if not local.is_final and (before.is_final or before.step > local.step):
        raise UsageError(f"it is at step {before.step:,}, ahead of this folder, and is kept")
    if before.is_final and before.stamp(weights) not in ("", local.stamp(weights)):
        raise UsageError(
            "it holds a finished run with other weights, and is kept. Choose another name or "
            "checkpoint.copy_to"
        )


def _irreplaceable(before: Index, local: Index) -> list[str]:
    """The copy's newest checkpoint stays as it is until a later one has arrived."""
    newest = resumable(before.files).get(before.step)
    return [newest] if newest and before.step >= local.step else []


def _is_in(name: str, checkpoints: list[str]) -> bool:
    return checkpoint_of(name) in checkpoints


def _snapshot(folder: RunFolder, cleanup: ExitStack) -> dict[str, _Opened]:
    """In the order of sending. An open file can still be read after it is pruned."""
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

    # Opened from last to first: the result claims no more than the checkpoints hold, and those no
    # more than the record.
    result = opened({folder.result.name: folder.result} if folder.result.exists() else {})
    checkpoints = opened(checkpoint_files(folder))
    rest: dict[str, _Opened] = {}
    for path in folder.contents():
        if path not in (folder.result, folder.checkpoints):
            rest |= opened(files_in(path, path.name))
    return rest | checkpoints | result


def _stamp(name: str, opened: dict[str, _Opened], alive: Alive) -> str:
    """A checkpoint's manifest stands for all of it, and a file of older weights never changes."""
    if checkpoint := checkpoint_of(name):
        name = f"{checkpoint}/{MANIFEST}"
    if name not in opened:
        return ""
    (file, left), digest = opened[name], hashlib.sha256()
    while left and (block := file.read(min(left, 2**26))):
        digest.update(block)
        left -= len(block)
        alive(0)
    file.seek(0)
    return digest.hexdigest()
