"""A run's checkpoints. One is either whole under its final name, or not there."""

import logging
import re
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evenstep.checkpoint.checkpoint import Checkpoint, Receipt
from evenstep.runs.files import sync

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckpointStore:
    folder: Path

    def at(self, step: int) -> Checkpoint:
        return Checkpoint(self.folder / f"step-{step}")

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(0|[1-9][0-9]*)", path.name) for path in self.folder.glob("*"))
        return sorted(int(name[1]) for name in names if name)

    def newest(self) -> Checkpoint | None:
        """The newest that is intact."""
        return next(map(self.at, filter(self._is_intact, reversed(self.steps()))), None)

    def intact_steps(self) -> list[int]:
        return list(filter(self._is_intact, self.steps()))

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
            shutil.rmtree(leftover, ignore_errors=True)

    def prune(self, keep: int, best_step: int | None) -> None:
        for step in self.steps()[:-keep]:
            if step != best_step:
                # Renamed first, so that a kill cannot leave half a checkpoint under a real name.
                shutil.rmtree(self.at(step).path.rename(self._aside(step)), ignore_errors=True)

    def _aside(self, step: int) -> Path:
        return self.folder / f".step-{step}.partial"
