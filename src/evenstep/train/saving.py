"""Saving, in which every rank takes part, now or in the background."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy

from evenstep.checkpoint.store import Checkpoint, CheckpointStore, Receipt, Share
from evenstep.engine.engine import Engine
from evenstep.errors import UsageError
from evenstep.memory.devices import host_memory
from evenstep.protocols import Stored
from evenstep.tracking.logs import timed
from evenstep.train.experiment import Experiment
from evenstep.train.recorder import Recorder
from evenstep.train.state import TrainState

_SLOW_SECONDS = 1.0
_COPY_SHARE = 0.1
"""Of a rank's part of the host's memory."""


class Saver:
    def __init__(
        self,
        engine: Engine,
        store: CheckpointStore,
        experiment: Experiment,
        recorder: Recorder,
        progress: TrainState,
        is_saved: bool,
        before_commit: Callable[[], None],
    ) -> None:
        self._before_commit = before_commit
        self._engine, self._store, self._settings = engine, store, experiment.settings.checkpoint
        self._recorder, self._world = recorder, engine.world
        self._saved_step = progress.step if is_saved else None
        self._in_background = self._settings.background is True
        self._ranks_on_node = experiment.plan.layout.devices
        self._keep_every = experiment.plan.keep_every
        self._stretch = self._stretch_at(progress)
        self._thread = ThreadPoolExecutor(1, "save")
        self._pending: tuple[Future[Receipt], TrainState] | None = None

    def save(self, progress: TrainState) -> None:
        if progress.step == self._saved_step:
            if self._world.is_main and not self._pending:
                self._thin_out(progress)  # The start that saved it may have been killed first.
            return
        self.wait()
        before, self._stretch = self._stretch, self._stretch_at(progress)
        is_start = self._settings.at_start and progress.step == progress.first_step
        if is_start or self._stretch > before:
            progress.kept_steps.append(progress.step)
        self._saved_step, draft = progress.step, self._store.draft(progress.step)
        share = Share.of(self._world.rank, self._engine.weights(), self._engine.optimizer_state())
        if self._in_background:
            self._pending = self._thread.submit(draft.write, share.frozen()), deepcopy(progress)
            return
        started = time.monotonic()
        with timed("Saving"):
            self._commit(draft.write(share), progress)
        if self._settings.background == "auto":
            self._in_background = self._is_worth_a_copy(share, time.monotonic() - started)

    def _is_worth_a_copy(self, share: Share, seconds: float) -> bool:
        is_tight = share.size > _COPY_SHARE * host_memory() / self._ranks_on_node
        is_slow, is_tight = self._world.anyone(seconds > _SLOW_SECONDS, is_tight)
        return is_slow and not is_tight

    def poll(self) -> None:
        """The thread only writes files. The ranks agree here, between steps, that all are done."""
        if self._pending and not self._world.anyone(not self._pending[0].done())[0]:
            self.wait()

    def wait(self) -> None:
        if self._pending:
            (writing, progress), self._pending = self._pending, None
            self._commit(writing.result(), progress)

    def weights_at(self, step: int) -> Mapping[str, Stored]:
        """Returns the weights of the best checkpoint, which is never pruned."""
        checkpoint = self._world.ask_main(lambda: self._intact(step))
        return checkpoint.weights()

    def _intact(self, step: int) -> Checkpoint:
        if damage := (checkpoint := self._store.at(step)).damage():
            raise UsageError(
                f"The best checkpoint, {checkpoint.path}, is this run's result under "
                f"eval.patience, and {damage}. Put back an intact copy, or remove the run's "
                "checkpoints to train it again."
            )
        return checkpoint

    def close(self) -> None:
        """After a failure, takes away what was not finished."""
        self._thread.shutdown()
        if self._world.is_main:
            self._store.remove_drafts()

    def _commit(self, receipt: Receipt, progress: TrainState) -> None:
        receipts = self._world.gather(receipt)
        self._before_commit()
        if self._world.is_main:
            self._recorder.sync()
            self._store.commit(progress.step, receipts, progress.to_saved())
            self._recorder.saved(progress)
            self._thin_out(progress)

    def _thin_out(self, progress: TrainState) -> None:
        settings, store = self._settings, self._store
        if settings.keep:
            store.prune(settings.keep, spared={progress.best_step, *progress.kept_steps})
        if settings.older != "whole":
            only = self._engine.trained_names if settings.older == "trainable" else None
            for step in set(store.steps()) - {progress.step, progress.best_step}:
                store.shrink(step, only)

    def _stretch_at(self, progress: TrainState) -> int:
        return self._keep_every.count_in(progress.step, progress.seconds, progress.cursor.epoch)
