"""Where weights come from: a run folder, one of its checkpoints, or a file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from evenstep.checkpoint.checkpoint import Checkpoint
from evenstep.checkpoint.store import CheckpointStore
from evenstep.checkpoint.tensors import read_weights
from evenstep.errors import UsageError
from evenstep.protocols import Stored
from evenstep.runs.checkpoints import MANIFEST
from evenstep.runs.files import sha256
from evenstep.runs.folder import RunFolder


@dataclass(frozen=True)
class Origin:
    path: Path
    checkpoint: Checkpoint | None

    def weights(self) -> Mapping[str, Stored]:
        return self.checkpoint.weights() if self.checkpoint else read_weights(self.path)

    def fingerprint(self) -> str:
        """Of the weights alone, as a checkpoint also holds the seconds that training took."""
        return (self.checkpoint.weights_checksum() if self.checkpoint else sha256(self.path))[:16]


def find_origin(setting: str, path: Path, needs_checkpoint: bool) -> Origin:
    """`setting` is what messages call the path."""
    if not path.exists():
        raise UsageError(f"{setting} does not exist. Name a run, a checkpoint or a weights file.")
    if (path / MANIFEST).exists() or (path.is_dir() and path.parent.name == "checkpoints"):
        if damage := Checkpoint(path).damage():
            raise UsageError(f"{setting} is damaged: {damage}. Use another checkpoint.")
        return Origin(path, Checkpoint(path))
    run = RunFolder(path)
    weights = path if path.is_file() else _final_weights(run)
    if weights and not needs_checkpoint:
        return Origin(weights, None)
    if checkpoint := _result_checkpoint(run) or CheckpointStore(run.checkpoints).newest():
        return Origin(checkpoint.path, checkpoint)
    if weights:
        raise UsageError(
            f"{setting} holds only weights. Use init.load=model, or name a checkpoint."
        )
    raise UsageError(
        f"{setting} holds no intact checkpoint or {run.weights.name}. Name a run that has saved, a "
        "checkpoint or a weights file."
    )


def run_folder_of(path: Path) -> RunFolder | None:
    """Returns the run or the export that these weights belong to, or that `path` is."""
    for place in (path, path.resolve()):
        if place.parent.name == "checkpoints":
            place = place.parent.parent
        elif place == RunFolder(place.parent).weights:
            place = place.parent
        if RunFolder(place).preprocessing.is_dir():
            return RunFolder(place)
    return None


def _result_checkpoint(run: RunFolder) -> Checkpoint | None:
    """Returns the best checkpoint of a run that has it as its result."""
    result = run.read_result()
    if not result or not result.weights_step or result.weights_step == result.step:
        return None
    checkpoint = CheckpointStore(run.checkpoints).at(result.weights_step)
    if damage := checkpoint.damage():
        raise UsageError(f"{checkpoint.path} is the run's result, and {damage}. Name another.")
    return checkpoint


def _final_weights(run: RunFolder) -> Path | None:
    if not run.weights.is_file():
        return None
    result = run.read_result()
    is_altered = result and result.weights_sha256 not in (None, sha256(run.weights))
    return None if is_altered else run.weights
