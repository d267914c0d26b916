"""Makes the short runs of `evenstep check`, and probes a model for what depends on the layout."""

import math
import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from evenstep.checkpoint.store import CheckpointStore
from evenstep.config.fields import Duration, in_bytes
from evenstep.config.job import Job
from evenstep.config.layout import DEGREES, Limits
from evenstep.config.settings import Settings
from evenstep.engine.losses import as_total
from evenstep.engine.precision import Numerics
from evenstep.errors import UsageError
from evenstep.launch.jobs import JobOutcome, run_job, run_on_ranks
from evenstep.launch.ranks import Report
from evenstep.memory.devices import capacity_of
from evenstep.parallel.batch_norm import batch_norms
from evenstep.parallel.parallelize import allocate
from evenstep.parallel.world import World
from evenstep.protocols import MicroBatch
from evenstep.runs.folder import RunFolder
from evenstep.runs.metrics import Row, read_rows
from evenstep.runs.result import Ending, Status
from evenstep.train.experiment import Experiment, Preparer
from evenstep.train.memory import Forecast

# Short runs


class ShortRunError(Exception):
    """A short run has failed, diverged or, with a `UsageError` as the cause, been refused."""


@dataclass(frozen=True)
class ShortRun:
    """The metrics and the final weights of a few steps."""

    rows: list[Row]
    weights: str
    """The checksum of the final weights."""

    def difference(self, other: "ShortRun", key: str) -> float:
        """Returns a metric's largest difference over the steps, relative to its largest value."""
        own, others = ([row[key] for row in run.rows if key in row] for run in (self, other))
        # A step that overflowed has no norm.
        pairs = [pair for pair in zip(own, others, strict=False) if pair.count(None) < 2]
        if len(own) != len(others) or any(None in pair for pair in pairs):
            return math.inf
        largest = max((abs(value) for pair in pairs for value in pair), default=0)
        return float(max(abs(a - b) for a, b in pairs) / largest) if largest else 0.0


class ShortRunner:
    """Makes short runs in a temporary folder, through the same code as any run."""

    def __init__(self, folder: Path) -> None:
        self._folders = (RunFolder(folder / str(number)) for number in count())

    def run(self, settings: Settings, *attempts: int, in_eval_mode: bool = False) -> ShortRun:
        """Trains for so many steps in each attempt, and resumes from one attempt to the next."""
        folder = next(self._folders)
        for steps in attempts:
            train = settings.train.model_copy(update={"stop_after": Duration.parse(steps)})
            placed = settings.model_copy(update={"run_dir": str(folder.path), "train": train})
            try:
                with _silence():
                    outcome = run_job(Job(placed, in_eval_mode=in_eval_mode), isolate=True)
            except UsageError as error:
                raise ShortRunError(f"refused: {error}") from error
            _require_success(outcome)
        store = CheckpointStore(folder.checkpoints)
        rows = list(read_rows(folder.metrics))
        return ShortRun(rows, store.at(store.steps()[-1]).weights_checksum())


def _require_success(outcome: JobOutcome) -> None:
    if outcome.signals:
        raise KeyboardInterrupt
    if outcome.ending.status in (Status.FAILED, Status.DIVERGED):
        raise ShortRunError(f"{outcome.ending.status}: {outcome.ending.reason}")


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


# Probing the model


@dataclass(frozen=True)
class Findings:
    """What a probe has found out about a model, which decides the layouts and the verdicts."""

    steps: int | None
    micro_batch: int
    """The largest micro-batch that fits twice, since a comparison's ranks share this machine."""
    limits: Limits
    planned: tuple[str, ...]
    """The keys of `parallel` that the model has a sharding plan for."""
    causes: dict[str, list[str]]
    """Each reason to expect differences, with the modules behind it."""
    is_deterministic_in_eval_mode: bool
    mixes_samples: bool
    notes: tuple[str, ...]


def examine(settings: Settings) -> Findings:
    """Runs `probe` in a process of its own, since this one must not compute before it forks."""
    with _silence():
        outcome = run_on_ranks(partial(_probe, settings), settings, isolate=True, pausable=False)
    _require_success(outcome)
    return next(report for report in outcome.reports if isinstance(report, Findings))


def _probe(settings: Settings, _world: World, _signals: Any, report: Report) -> Ending:
    report(probe(settings))
    return Ending(Status.FINISHED)


def probe(settings: Settings) -> Findings:
    """Finds what in a model makes its steps depend on the layout."""
    experiment, capacity = Preparer().prepare(settings), capacity_of(settings.hardware)
    if not capacity.is_gpu:
        capacity = capacity._replace(size=capacity.size // 2)
    forecast, sizes = Forecast(experiment, capacity), experiment.plan.layout.smaller()
    if not (fitting := next(filter(forecast.fits, sizes), None)):
        raise UsageError(
            f"The check compares with one device, which would need about "
            f"{in_bytes(forecast.peak(sizes[-1]).total)} and has {in_bytes(capacity.size)}. "
            "Check a smaller model of the same kind, such as one with two layers."
        )
    model, numerics = experiment.build_model(), Numerics(settings.precision, torch.device("cpu"))
    allocate(model)
    numerics.cast_model(model)

    def loss(count: int, skip: int = 0) -> float:
        return _loss_sum(experiment, model, numerics, experiment.data.first_batch(count, skip))

    draws, causes = _RandomnessWatcher(model), dict[str, list[str]]()
    loss(2)
    for name, module in draws.found.items():
        is_dropout = "drop" in type(module).__name__.lower() or hasattr(module, "dropout")
        causes.setdefault("dropout" if is_dropout else "random numbers", []).append(name)
    if norms := [name for name, norm in batch_norms(model).items() if norm.training]:
        causes["batch norm"] = norms
    draws.found.clear()
    model.eval()
    together, apart = loss(4), loss(2) + loss(2, skip=2)
    limit = 1e-4 if settings.precision.name in ("fp64", "fp32", "tf32") else 5e-2
    parts = forecast.footprint.parts
    return Findings(
        experiment.plan.steps,
        fitting.micro_batch,
        forecast.footprint.limits,
        planned=tuple(key for key in (*DEGREES, "sequence") if parts.allows(key)),
        causes=causes,
        is_deterministic_in_eval_mode=not draws.found,
        mixes_samples=not draws.found and abs(together - apart) > limit * abs(together),
        notes=tuple(experiment.cautions()),
    )


@torch.no_grad()
def _loss_sum(
    experiment: Experiment, model: nn.Module, numerics: Numerics, batch: MicroBatch
) -> float:
    task, data = experiment.task, numerics.place(batch.data)
    with numerics.autocast():
        output = task.forward(model, data)
    total = as_total("The loss", task.loss(numerics.widen(output), data), batch)
    return float(total[0] if isinstance(total, tuple) else total * batch.size)


class _RandomnessWatcher:
    """Notes each module that draws random numbers itself, and not only through another."""

    def __init__(self, model: nn.Module) -> None:
        self.found: dict[str, nn.Module] = {}
        self._names = {
            module: name or type(module).__name__ for name, module in model.named_modules()
        }
        self._running: list[nn.Module] = []
        self._state: object = None
        for module in self._names:
            module.register_forward_pre_hook(self._enter)
            module.register_forward_hook(self._leave)

    def _enter(self, module: nn.Module, *_: Any) -> None:
        self._look()
        self._running.append(module)

    def _leave(self, *_: Any) -> None:
        self._look()
        self._running.pop()

    def _look(self) -> None:
        host: Tensor = torch.get_rng_state()
        numpy: Any = np.random.get_state()
        state = host.numpy().tobytes(), random.getstate(), numpy[1].tobytes(), numpy[2]
        if self._running and state != self._state:
            self.found[self._names[self._running[-1]]] = self._running[-1]
        self._state = state
