"""Errand: at a run's start, takes over from its copy if that is further on."""

import io
import shutil
from pathlib import Path

from evenstep.remote.contents import checkpoint_of, local_checkpoints
from evenstep.remote.errands import Alive
from evenstep.remote.index import Index, check_destination
from evenstep.remote.store import Store, inside
from evenstep.runs.checkpoints import adopt, all_saved_in
from evenstep.runs.files import sync
from evenstep.runs.folder import RunFolder

_PROBE = "probe.partial"


def exists(alive: Alive, url: str, path: str) -> bool:
    return bool(_read_writable(Store(url, alive), RunFolder(Path(path))).files)


def restore(alive: Alive, url: str, path: str) -> int | None:
    """The step that the folder has been brought to, or None if it is not behind."""
    store, folder = Store(url, alive), RunFolder(Path(path))
    index = _read_writable(store, folder)
    if not index.is_final and index.step <= max(local_checkpoints(folder), default=-1):
        return None
    draft = RunFolder(folder.path / ".copy.partial")
    try:
        for name in index.files:
            store.download(name, inside(draft.path, name))
            sync(draft.path / name)
        # Onto another disk, if the run's checkpoints are there.
        alive(sum(size for name, (size, _) in index.files.items() if checkpoint_of(name)) / 2**23)
        _move_in(draft, folder)
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)
    return max(index.step, 0)


def _read_writable(store: Store, folder: RunFolder) -> Index:
    """Only a write tells a missing bucket from a missing copy."""
    check_destination(store, folder)
    index = Index.read(store)
    if not index.files:
        store.write(_PROBE, io.BytesIO(b"?"), 1)
        store.remove(_PROBE)
    return index


def _move_in(draft: RunFolder, folder: RunFolder) -> None:
    """In an order that a kill may cut short: the record before checkpoints, the result last."""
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
    """In place, because a queued job has its log open already."""
    with log.open("ab") as file:
        file.write(text.removeprefix(log.read_bytes()))
