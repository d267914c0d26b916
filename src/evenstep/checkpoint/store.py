"""A run's checkpoints. One is either whole under its final name, or not there."""

import logging
import shutil
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evenstep.checkpoint.checkpoint import Checkpoint, Receipt
from evenstep.checkpoint.tensors import write_whole
from evenstep.runs.checkpoints import name_of, saved_in
from evenstep.runs.files import replacing, sync

log = logging.getLogger(__name__)

_SUFFIXES = {"weights": ".safetensors", "trainable": ".trainable.safetensors"}


@dataclass(frozen=True)
class CheckpointStore:
    folder: Path
    prefix: str | None = None
    """For those that are written. Any is read."""

    def at(self, step: int) -> Checkpoint:
        found = saved_in(self.folder).get(step)
        return Checkpoint(found or self.folder / name_of(step, self.prefix))

    def steps(self) -> list[int]:
        return list(saved_in(self.folder))

    def newest(self) -> Checkpoint | None:
        """The newest that is intact."""
        return next(map(self.at, filter(self._is_intact, reversed(self.steps()))), None)

    def all_weights(self) -> dict[int, Path]:
        """The intact checkpoints, and the files of whole weights that older ones have become."""
        whole = {
            step: path for step, path in saved_in(self.folder).items() if self._is_intact(step)
        }
        return dict(sorted((saved_in(self.folder, _SUFFIXES["weights"]) | whole).items()))

    def _is_intact(self, step: int) -> bool:
        if damage := self.at(step).damage():
            log.warning("The checkpoint of step %d is damaged: %s. It is not used.", step, damage)
        return not damage

    def recover(self) -> Checkpoint | None:
        """Like `newest`, and makes room for the steps after it to be saved again."""
        self.remove_drafts()
        newest = self.newest()
        for step in reversed(self.steps()):
            if (checkpoint := self.at(step)) == newest:
                break
            checkpoint.path.rename(self.folder / f"damaged-{time.time_ns()}-step-{step}")
        return newest

    def draft(self, step: int) -> Checkpoint:
        return Checkpoint(self._aside(step))

    def commit(self, step: int, receipts: Sequence[Receipt], progress: dict[str, Any]) -> None:
        self.draft(step).seal(receipts, progress)
        self._aside(step).rename(self.at(step).path)
        sync(self.folder)

    def remove_drafts(self) -> None:
        for leftover in self.folder.glob(".*.partial"):
            shutil.rmtree(leftover, ignore_errors=True) if leftover.is_dir() else leftover.unlink()

    def prune(self, keep: int, spared: Collection[int | None]) -> None:
        """Removes all but the newest, in whichever form they are."""
        forms = [saved_in(self.folder, suffix) for suffix in ("", *_SUFFIXES.values())]
        older = sorted({step for form in forms for step in form})[:-keep]
        for step in set(older).difference(spared):
            for path in (form[step] for form in forms if step in form):
                self._remove(step) if path.is_dir() else path.unlink()

    def shrink(self, step: int, only: Collection[str] | None) -> None:
        """Leaves of a checkpoint one file: all its weights, or `only` those."""
        checkpoint = self.at(step)
        if not self._is_intact(step):
            return
        weights = {n: t for n, t in checkpoint.weights().items() if only is None or n in only}
        suffix = _SUFFIXES["weights" if only is None else "trainable"]
        with replacing(self.folder / f"{checkpoint.path.name}{suffix}") as draft:
            write_whole(draft, weights)
        self._remove(step)

    def _remove(self, step: int) -> None:
        # Renamed first, so that a kill cannot leave half a checkpoint under a real name.
        shutil.rmtree(self.at(step).path.rename(self._aside(step)), ignore_errors=True)

    def _aside(self, step: int) -> Path:
        return self.folder / f".step-{step}.partial"
