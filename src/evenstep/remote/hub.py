"""Pushes a run's model and checkpoints to the Hugging Face Hub. `push` runs in a worker process."""

import posixpath
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from evenstep.config.sections import Hub
from evenstep.errors import UsageError, needs
from evenstep.remote.contents import local_checkpoints
from evenstep.runs.checkpoints import MANIFEST, link_or_copy
from evenstep.runs.files import replacing
from evenstep.runs.folder import RunFolder, files_in, public_preprocessing
from evenstep.worker import NoLoginError, keep_alive

_LAST = "last-checkpoint"
_CARD = "README.md"
_PIN_SUFFIX = ".held"
_SHARD = re.compile(r"(model|optimizer|task|ema|attributes|callbacks)(-[0-9]+)?\.safetensors")
_SLOWEST_BYTES_A_SECOND = 2**20
"""The client reports no progress, so the time limit follows from the size."""
_EXPORT_SECONDS = 3600

_pushed: set[Path] = set()
"""The run folder and the checkpoints whose model this process has pushed."""


def push(path: str, hub: dict[str, Any], is_pretrained: bool) -> None:
    """Pushes the run's newest model, and the checkpoints that `hub.push` asks for, in one commit.

    With nothing to push yet, it makes the repository, which shows a bad token early.
    """
    folder, repository = RunFolder(Path(path)), _Repository(hub)
    result = folder.read_result()
    is_finished = result and result.status == "finished" and folder.weights.exists()
    step, newest = _pin_newest(folder) if hub["push"] != "end" else (0, None)
    source, links = folder.path if is_finished else newest, _pins(folder)
    if source and source not in _pushed:
        with ExitStack() as cleanup:
            if hub["push"] != "all_checkpoints":
                cleanup.callback(_unpin, links.values())
            files = _model_files(folder, source, is_pretrained, cleanup)
            if hub["push"] == "checkpoint" and newest:
                files |= files_in(newest, _LAST)
            for name, link in links.items() if hub["push"] == "all_checkpoints" else ():
                files |= files_in(link, f"checkpoints/{name}")
            repository.commit(files, "Final model" if is_finished else f"Step {step}")
        _pushed.add(source)
        _unpin(links.values())
    elif newest:
        _unpin([newest])


class _Repository:
    """A branch of a repository on the Hub. Both are created if they are missing."""

    def __init__(self, hub: dict[str, Any]) -> None:
        self._client = needs("huggingface_hub", "huggingface", "hub.repo")
        self._api, self._branch = self._client.HfApi(), hub["revision"]
        keep_alive()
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
        keep_alive(sum(file.stat().st_size for file in files.values()) / _SLOWEST_BYTES_A_SECOND)
        changes += [self._client.CommitOperationAdd(name, file) for name, file in files.items()]
        self._api.create_commit(self._id, changes, commit_message=message, revision=self._branch)


def _stale(there: list[str], files: dict[str, Path]) -> list[str]:
    """Returns the shards of another layout in the checkpoints that `files` replace."""
    replaced = {posixpath.dirname(name) for name in files if name.endswith(f"/{MANIFEST}")}
    shards = (name for name in there if _SHARD.fullmatch(posixpath.basename(name)))
    return [name for name in shards if posixpath.dirname(name) in replaced and name not in files]


def _model_files(
    folder: RunFolder, source: Path, is_pretrained: bool, cleanup: ExitStack
) -> dict[str, Path]:
    """Returns the files that `evenstep export` writes, and runs it only to convert some."""
    weights = source / folder.weights.name
    is_shareable = folder.shareable_config() == folder.config.read_text(encoding="utf-8")
    if weights.exists() and not is_pretrained and is_shareable:
        files = {weights.name: weights, folder.config.name: folder.config}
        return files | public_preprocessing(folder)
    out = folder.path / ".export.partial"
    shutil.rmtree(out, ignore_errors=True)
    cleanup.callback(shutil.rmtree, out, ignore_errors=True)
    keep_alive(_EXPORT_SECONDS)
    command = [sys.executable, "-P", "-m", "evenstep", "export", str(source), str(out)]
    export = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace"
    )
    if export.returncode:
        cause = export.stderr.strip().rpartition("\n")[2] or f"exit code {export.returncode}"
        raise UsageError(f"the model could not be exported ({cause})")
    keep_alive()
    return files_in(out, "")


class Branches:
    """The branches that a sweep's jobs push to, kept so that none overwrites another's model."""

    def __init__(self) -> None:
        self._users: dict[tuple[str, str], RunFolder] = {}

    def reserve(self, hub: Hub, folder: RunFolder) -> None:
        """Refuses a job whose branch is another's, unless both jobs have begun already."""
        if not hub.repo:
            return
        branch = hub.revision or "main"
        first = self._users.setdefault((hub.repo, branch), folder)
        if first != folder and not (first.result.exists() and folder.result.exists()):
            raise UsageError(
                f"hub.repo={hub.repo}: several jobs would push to its branch {branch}, each over "
                "the model of the one before. Give each its own by the settings that are swept, "
                "as in 'hub.revision=seed-${seed}', or push the best one afterwards by running "
                "its command with hub.repo."
            )


# Pins: hard links that keep a checkpoint for the Hub after the run has pruned it.


def pin(checkpoint: Path) -> Path:
    """Returns a hidden copy of the checkpoint, made of hard links where that is possible."""
    link = checkpoint.with_name(f".{checkpoint.name}{_PIN_SUFFIX}")
    if not link.exists():
        with replacing(link) as draft:
            shutil.copytree(checkpoint, draft, copy_function=link_or_copy)
    return link


def _pins(folder: RunFolder) -> dict[str, Path]:
    """Returns the run's pins, by their checkpoints' names."""
    links = sorted(folder.checkpoints.glob(f".*{_PIN_SUFFIX}"))
    return {link.name[1:].removesuffix(_PIN_SUFFIX): link for link in links}


def _unpin(links: Iterable[Path]) -> None:
    for link in links:
        # Renamed first, so that a kill cannot leave half a checkpoint to be pushed.
        with suppress(OSError):
            shutil.rmtree(link.rename(link.with_name(f"{link.name}.partial")), ignore_errors=True)


def _pin_newest(folder: RunFolder) -> tuple[int, Path | None]:
    """Pins the newest checkpoint, and returns its step and the pin."""
    while checkpoints := local_checkpoints(folder):
        step = max(checkpoints)
        try:
            return step, pin(checkpoints[step])
        except OSError:
            if checkpoints[step].exists():  # Otherwise it has just been pruned.
                raise
    return 0, None
