"""Saving, in which every rank takes part, now or in the background."""

from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy

from evenstep.checkpoint.checkpoint import Receipt, Share
from evenstep.checkpoint.store import CheckpointStore
from evenstep.config.saving import Checkpoint
from evenstep.engine.engine import Engine
from evenstep.training.progress import Progress
from evenstep.training.recorder import Recorder


class Saver:
    def __init__(
        self,
        engine: Engine,
        store: CheckpointStore,
        settings: Checkpoint,
        recorder: Recorder,
        saved_step: int | None,
    ) -> None:
        self._engine, self._store, self._settings = engine, store, settings
        self._recorder, self._saved_step, self._world = recorder, saved_step, engine.world
        self._thread = ThreadPoolExecutor(1, "save")
        self._pending: tuple[Future[Receipt], Progress] | None = None

    def save(self, progress: Progress) -> None:
        if progress.step == self._saved_step:
            return
        self.wait()
        self._saved_step, draft = progress.step, self._store.draft(progress.step)
        share = Share.of(self._world.rank, self._engine.weights(), self._engine.optimizer_state())
        if self._settings.background:
            self._pending = self._thread.submit(draft.write, share.frozen()), deepcopy(progress)
        else:
            self._commit(draft.write(share), progress)

    def poll(self) -> None:
        """The thread only writes files. The ranks agree here, between steps, that all are done."""
        if self._pending and not self._world.anyone(not self._pending[0].done())[0]:
            self.wait()

    def wait(self) -> None:
        if self._pending:
            (writing, progress), self._pending = self._pending, None
            self._commit(writing.result(), progress)

    def close(self) -> None:
        """After a failure, takes away what was not finished."""
        self._thread.shutdown()
        if self._world.is_main:
            self._store.remove_drafts()

    def _commit(self, receipt: Receipt, progress: Progress) -> None:
        receipts = self._world.gather(receipt)
        if self._world.is_main:
            self._recorder.sync()
            self._store.commit(progress.step, receipts, progress.to_saved())
            self._recorder.saved(progress)
            if self._settings.keep:
                self._store.prune(self._settings.keep, progress.best_step)
