"""Short runs in a temporary folder, through the same path as any run, and their differences."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from evenstep.checkpoint.store import CheckpointStore
from evenstep.config.duration import Duration
from evenstep.config.job import Job
from evenstep.config.settings import Settings
from evenstep.engine.world import World
from evenstep.errors import UsageError
from evenstep.launch.jobs import Outcome, run_job, run_on_ranks
from evenstep.launch.ranks import Report
from evenstep.runs.folder import RunFolder
from evenstep.runs.metrics import Row, read_rows
from evenstep.runs.result import Ending, Status
from evenstep.training.probe import Findings, probe


class TrialError(Exception):
    """A run that failed, diverged or, with a `UsageError` as its cause, was refused."""


@dataclass(frozen=True)
class Trial:
    rows: list[Row]
    weights: str
    """Their checksum."""

    def difference(self, other: "Trial", key: str) -> float:
        """The largest over the steps, relative to the largest value."""
        own, others = ([row[key] for row in trial.rows if key in row] for trial in (self, other))
        # A step that overflowed has no norm.
        pairs = [pair for pair in zip(own, others, strict=False) if pair.count(None) < 2]
        if len(own) != len(others) or any(None in pair for pair in pairs):
            return math.inf
        largest = max((abs(value) for pair in pairs for value in pair), default=0)
        return float(max(abs(a - b) for a, b in pairs) / largest) if largest else 0.0


class Trials:
    def __init__(self, folder: Path) -> None:
        self._folders = (RunFolder(folder / str(number)) for number in count())

    def run(self, settings: Settings, *legs: int, in_eval_mode: bool = False) -> Trial:
        """Stops and resumes between the `legs`, each of so many steps."""
        folder = next(self._folders)
        for steps in legs:
            train = settings.train.model_copy(update={"stop_after": Duration.parse(steps)})
            placed = settings.model_copy(update={"run_dir": str(folder.path), "train": train})
            try:
                with _silence():
                    outcome = run_job(Job(placed, in_eval_mode=in_eval_mode), isolate=True)
            except UsageError as error:
                raise TrialError(f"refused: {error}") from error
            _require_success(outcome)
        store = CheckpointStore(folder.checkpoints)
        rows = list(read_rows(folder.metrics))
        return Trial(rows, store.at(store.steps()[-1]).weights_checksum())


def examine(settings: Settings) -> Findings:
    """In a process of its own, as this one must not compute before it forks."""
    with _silence():
        outcome = run_on_ranks(partial(_probe, settings), settings, isolate=True, pausable=False)
    _require_success(outcome)
    return next(report for report in outcome.reports if isinstance(report, Findings))


def _probe(settings: Settings, _world: World, _signals: Any, report: Report) -> Ending:
    report(probe(settings))
    return Ending(Status.FINISHED)


def _require_success(outcome: Outcome) -> None:
    if outcome.signals:
        raise KeyboardInterrupt
    if outcome.ending.status in (Status.FAILED, Status.DIVERGED):
        raise TrialError(f"{outcome.ending.status}: {outcome.ending.reason}")


@contextmanager
def _silence() -> Iterator[None]:
    sys.stdout.flush()
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with Path(os.devnull).open("w", encoding="utf-8") as nowhere:
        for descriptor in saved:
            os.dup2(nowhere.fileno(), descriptor)
    try:
        yield
    finally:
        for descriptor, copy in saved.items():
            os.dup2(copy, descriptor)
            os.close(copy)
