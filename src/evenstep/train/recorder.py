"""Writes down what the loop does: the record, checkpoints and result, and their mirrors."""

import logging
from collections.abc import Callable
from functools import partial

from evenstep.checkpoint.store import CheckpointStore
from evenstep.memory.devices import peak_flops, peak_memory
from evenstep.runs.files import replacing, sha256
from evenstep.runs.folder import RunFolder
from evenstep.runs.metrics import MetricsFile, Row
from evenstep.runs.result import PEER_FAILED, Attempt, Best, Ending, Result
from evenstep.tracking.display import Display, Meters
from evenstep.tracking.logs import FILE_ONLY
from evenstep.tracking.tensorboard import TensorBoardLogger
from evenstep.tracking.wandb import WandbLogger
from evenstep.train.experiment import Experiment
from evenstep.train.memory import flops_per_sample
from evenstep.train.state import TrainState

log = logging.getLogger(__name__)


class Recorder:
    """Every rank remembers the last metrics. Only the main rank's recorder writes."""

    def step(self, progress: TrainState, row: Row, must_keep: bool, overflowed: bool) -> None:
        if "tokens" not in row:
            progress.metrics.pop("tokens", None)
        progress.metrics.update(row)

    def evaluation(self, progress: TrainState, split: str, metrics: Row) -> None:
        progress.metrics.update(metrics)

    def sync(self) -> None:
        pass

    def saved(self, progress: TrainState) -> None:
        pass

    def save_final_weights(self, step: int) -> None:
        pass

    def end(self, progress: TrainState, ending: Ending) -> None:
        pass

    def abandon(self) -> None:
        pass


class MainRecorder(Recorder):
    def __init__(
        self,
        experiment: Experiment,
        folder: RunFolder,
        result: Result,
        progress: TrainState,
        on_saved: Callable[[], None],
    ) -> None:
        self._on_saved = on_saved
        self._settings, self._folder, self._result = experiment.settings, folder, result
        self._meters = _meters(experiment, result.legs[-1])
        self._write_result(progress)
        self._metrics = MetricsFile(folder.metrics, keep=progress.includes)
        progress.record = self._metrics.digest
        self._display = Display(experiment.plan, self._settings.log, self._meters)
        self._wandb = WandbLogger(self._settings, folder, result)
        self._tensorboard = TensorBoardLogger(self._settings, folder, result.run_id)

    def step(self, progress: TrainState, row: Row, must_keep: bool, overflowed: bool) -> None:
        super().step(progress, row, must_keep, overflowed)
        # Not sooner, so that a mistake which the first step reveals leaves no run in W&B.
        self._wandb.start()
        if overflowed:
            scale = row["train/loss_scale"]
            log.info("Step %d is skipped: it overflowed at loss scale %g.", progress.step, scale)
        if must_keep:
            self._append(progress, row)
        self._display.step(row, must_keep)

    def evaluation(self, progress: TrainState, split: str, metrics: Row) -> None:
        super().evaluation(progress, split, metrics)
        row = {"step": progress.step, **metrics}
        self._append(progress, row)
        is_best = split == "val" and progress.best_step == progress.step
        self._display.evaluation(row, split, is_best)

    def sync(self) -> None:
        self._metrics.sync()

    def saved(self, progress: TrainState) -> None:
        self._write_result(progress)
        log.info("Saved step %d.", progress.step, extra=FILE_ONLY)
        self._on_saved()

    def save_final_weights(self, step: int) -> None:
        """From the step's checkpoint, so that no rank has to hold the whole model."""
        with replacing(self._folder.weights) as draft:
            CheckpointStore(self._folder.checkpoints).at(step).export_weights(draft)
        self._result.weights_step = step
        self._result.weights_sha256 = sha256(self._folder.weights)
        self._result.weights_size = self._folder.weights.stat().st_size

    def end(self, progress: TrainState, ending: Ending) -> None:
        self._display.close()
        self._tensorboard.close()
        self._result.status, self._result.reason = ending
        if ending.reason == PEER_FAILED and (recorded := self._folder.read_result()):
            self._result.reason = recorded.reason or ending.reason
        self._result.record = self._metrics.digest
        try:
            self._metrics.close()
            self._write_result(progress)
        finally:
            self._wandb.finish(ending.status)

    def abandon(self) -> None:
        self._display.close()
        self._wandb.abandon()
        self._tensorboard.abandon()
        self._metrics.close()

    def _append(self, progress: TrainState, row: Row) -> None:
        self._metrics.append(row)
        progress.record = self._metrics.digest
        self._tensorboard.append(row)

    def _write_result(self, progress: TrainState) -> None:
        result = self._result
        result.step = result.legs[-1].last_step = progress.step
        result.steps = result.steps and max(result.steps, progress.step)
        result.legs[-1].peak_memory = self._meters.peak_memory()
        result.metrics = {key: value for key, value in progress.metrics.items() if key != "step"}
        result.best = None
        if progress.best_step is not None and progress.best_value is not None:
            metric = self._settings.eval.metric
            result.best = Best(metric=metric, value=progress.best_value, step=progress.best_step)
        result.write(self._folder.result)


def _meters(experiment: Experiment, leg: Attempt) -> Meters:
    peak = peak_flops(leg.device)
    flops = peak and flops_per_sample(experiment)
    busy_seconds = flops / (peak * leg.nodes * leg.devices) if peak and flops else None
    return Meters(partial(peak_memory, on_gpu=leg.device != "cpu"), busy_seconds)
