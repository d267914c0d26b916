"""Errand: pushes a run's model and checkpoints to the Hugging Face Hub, in one commit."""

import posixpath
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from evenstep.errors import UsageError, needs
from evenstep.remote.contents import files_in, local_checkpoints, public_preprocessing
from evenstep.remote.courier import NoLoginError
from evenstep.remote.errands import Alive
from evenstep.remote.holding import held, hold, release
from evenstep.runs.checkpoints import MANIFEST
from evenstep.runs.folder import RunFolder

_LAST = "last-checkpoint"
_CARD = "README.md"
_SHARD = re.compile(r"(model|optimizer)(-[0-9]+)?\.safetensors")
_SLOWEST_BYTES_A_SECOND = 2**20
"""The client reports no progress, so the time limit follows from the size."""
_EXPORT_SECONDS = 3600

_pushed: set[Path] = set()
"""The run folder and the checkpoints whose model this process has pushed."""


def push(alive: Alive, path: str, hub: dict[str, Any], is_pretrained: bool) -> None:
    """With nothing to push yet, it makes the repository, which shows a bad token early."""
    folder, repository = RunFolder(Path(path)), _Repository(hub, alive)
    result = folder.read_result()
    is_finished = result and result.status == "finished" and folder.weights.exists()
    step, newest = _hold_newest(folder) if hub["push"] != "end" else (0, None)
    source, links = folder.path if is_finished else newest, held(folder)
    if source and source not in _pushed:
        with ExitStack() as cleanup:
            if hub["push"] != "all_checkpoints":
                cleanup.callback(_release, links.values())
            files = _model_files(folder, source, is_pretrained, alive, cleanup)
            if hub["push"] == "checkpoint" and newest:
                files |= files_in(newest, _LAST)
            for name, link in links.items() if hub["push"] == "all_checkpoints" else ():
                files |= files_in(link, f"checkpoints/{name}")
            repository.commit(files, "Final model" if is_finished else f"Step {step}")
        _pushed.add(source)
        _release(links.values())
    elif newest:
        _release([newest])


class _Repository:
    def __init__(self, hub: dict[str, Any], alive: Alive) -> None:
        self._client = needs("huggingface_hub", "huggingface", "hub.repo")
        self._api, self._branch, self._alive = self._client.HfApi(), hub["revision"], alive
        alive(0)
        if not self._client.get_token():
            raise NoLoginError("there is no token. Set HF_TOKEN or run `hf auth login`")
        self._id = self._api.create_repo(hub["repo"], private=hub["private"], exist_ok=True).repo_id
        if self._branch not in (None, "main"):
            self._api.create_branch(self._id, branch=self._branch, exist_ok=True)

    def commit(self, files: dict[str, Path], message: str) -> None:
        there = self._api.list_repo_files(self._id, revision=self._branch)
        if _CARD in there:  # It may be the user's, and an adapter's export has only a blank one.
            files = {name: file for name, file in files.items() if name != _CARD}
        changes = [self._client.CommitOperationDelete(name) for name in _stale(there, files)]
        self._alive(sum(file.stat().st_size for file in files.values()) / _SLOWEST_BYTES_A_SECOND)
        changes += [self._client.CommitOperationAdd(name, file) for name, file in files.items()]
        self._api.create_commit(self._id, changes, commit_message=message, revision=self._branch)


def _stale(there: list[str], files: dict[str, Path]) -> list[str]:
    """Returns the shards of another layout in the checkpoints that `files` replace."""
    replaced = {posixpath.dirname(name) for name in files if name.endswith(f"/{MANIFEST}")}
    shards = (name for name in there if _SHARD.fullmatch(posixpath.basename(name)))
    return [name for name in shards if posixpath.dirname(name) in replaced and name not in files]


def _hold_newest(folder: RunFolder) -> tuple[int, Path | None]:
    while checkpoints := local_checkpoints(folder):
        step = max(checkpoints)
        try:
            return step, hold(checkpoints[step])
        except OSError:
            if checkpoints[step].exists():  # Otherwise it has just been pruned.
                raise
    return 0, None


def _release(links: Iterable[Path]) -> None:
    for link in links:
        with suppress(OSError):
            release(link)


def _model_files(
    folder: RunFolder, source: Path, is_pretrained: bool, alive: Alive, cleanup: ExitStack
) -> dict[str, Path]:
    """What `evenstep export` writes. It is run only where files have to be converted."""
    weights = source / folder.weights.name
    is_shareable = folder.shareable_config() == folder.config.read_text(encoding="utf-8")
    if weights.exists() and not is_pretrained and is_shareable:
        files = {weights.name: weights, folder.config.name: folder.config}
        return files | public_preprocessing(folder)
    out = folder.path / ".export.partial"
    shutil.rmtree(out, ignore_errors=True)
    cleanup.callback(shutil.rmtree, out, ignore_errors=True)
    alive(_EXPORT_SECONDS)
    command = [sys.executable, "-P", "-m", "evenstep", "export", str(source), str(out)]
    export = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace"
    )
    if export.returncode:
        cause = export.stderr.strip().rpartition("\n")[2] or f"exit code {export.returncode}"
        raise UsageError(f"the model could not be exported ({cause})")
    alive(0)
    return files_in(out, "")
