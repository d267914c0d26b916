"""`Callback`, and the built-in ones: early stopping, the plateau, the loggers and uploads.

The callback behind `inspect.*` is in inspection.py. `Run` chooses which of them a run has.
"""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from evenstep.checkpoint.store import CheckpointStore
from evenstep.config.schedulers import Plateau
from evenstep.memory.devices import peak_flops, peak_memory
from evenstep.remote.remotes import Remotes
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

if TYPE_CHECKING:
    from evenstep.train.trainer import Trainer

log = logging.getLogger(__name__)


class Callback:
    """Watches or steers a run. Every hook is optional, and one that is left out costs nothing.

    What a callback must remember through a resume is in `run.state`, which each checkpoint holds.
    """

    def on_start(self, run: "Trainer") -> None:
        """Runs at each attempt, once the model is restored."""

    def before_step(self, run: "Trainer") -> None:
        """Runs before a step's batch is fetched."""

    def before_update(self, run: "Trainer") -> None:
        """Runs when the gradients are whole, but not yet clipped or corrected to the mean's."""

    def after_step(self, run: "Trainer") -> None:
        """Runs once a step, after its update. A GPU may still be working on that."""

    def after_result(self, run: "Trainer", row: Row, is_logged: bool) -> None:
        """Runs when a step's loss has been read, which on a GPU is one step later."""

    def after_eval(self, run: "Trainer", metrics: Row) -> None:
        """Runs after each validation, and after the test."""

    def before_save(self, run: "Trainer") -> None:
        """Runs before a checkpoint is committed, to write what must reach the disk before it."""

    def after_save(self, run: "Trainer", saved: TrainState) -> None:
        """Runs on the main rank after the commit. By then training may be further than `saved`."""

    def on_end(self, run: "Trainer") -> None:
        """Runs when the run finishes, and not when it pauses, diverges or fails."""

    def on_exit(self, ending: Ending | None) -> None:
        """Runs last, however the attempt ends. Without an `ending`, the run is being discarded."""


class Hooks:
    """Calls each hook on the callbacks that have it, in their order."""

    def __init__(self, callbacks: Sequence[Callback], run: "Trainer") -> None:
        def hook(name: str) -> Callable[..., None]:
            default = getattr(Callback, name)
            own = [getattr(c, name) for c in callbacks if getattr(type(c), name) is not default]

            def call(*arguments: Any) -> None:
                for method in own:
                    method(run, *arguments)

            return call

        self.on_start = hook("on_start")
        self.before_step = hook("before_step")
        self.before_update = hook("before_update")
        self.after_step = hook("after_step")
        self.after_result = hook("after_result")
        self.after_eval = hook("after_eval")
        self.before_save = hook("before_save")
        self.after_save = hook("after_save")
        self.on_end = hook("on_end")


# Callbacks that steer the run, on every rank.


class EarlyStopping(Callback):
    """Counts the validations without improvement, and stops the run after `eval.patience`."""

    def on_start(self, run: "Trainer") -> None:
        self._stop_if_out_of_patience(run)

    def after_step(self, run: "Trainer") -> None:
        # A run's last step is always logged, and the validation that comes next may end this one.
        is_last_chance = run.state.stale_validations + 1 == run.settings.eval.patience
        if is_last_chance and run.is_regular_validation():
            run.logs_this_step = True

    def after_eval(self, run: "Trainer", metrics: Row) -> None:
        state = run.state
        if (cost := run.cost_of(metrics)) is None:
            return
        if cost < (math.inf if state.bar is None else state.bar):
            state.bar, state.stale_validations = cost - run.settings.eval.min_delta, 0
        else:
            state.stale_validations += 1
        self._stop_if_out_of_patience(run)

    def _stop_if_out_of_patience(self, run: "Trainer") -> None:
        settings = run.settings.eval
        if run.state.stale_validations == settings.patience:
            run.stop(f"no better {settings.metric} within eval.patience={settings.patience}")


class ReduceOnPlateau(Callback):
    """Counts the drops of the learning rate that `scheduler=plateau` then applies."""

    def __init__(self, settings: Plateau) -> None:
        self._settings = settings

    def after_eval(self, run: "Trainer", metrics: Row) -> None:
        if (cost := run.cost_of(metrics)) is not None:
            run.state.plateau.observe(cost, self._settings)


# Callbacks that write and send, on the main rank alone.


class RunRecord(Callback):
    """Writes metrics.jsonl, result.json and the final weights.

    To survive a crash, rows reach the disk before the checkpoint that follows them, and the result
    tells of a checkpoint only after its commit.
    """

    def __init__(self, folder: RunFolder, result: Result, state: TrainState, metric: str) -> None:
        self._folder, self._result, self._state, self._metric = folder, result, state, metric
        self._write_result(state)
        self._metrics = MetricsFile(folder.metrics, keep=state.includes)
        state.record = self._metrics.digest

    def after_result(self, run: "Trainer", row: Row, is_logged: bool) -> None:
        if is_logged:
            self._append(row)

    def after_eval(self, run: "Trainer", metrics: Row) -> None:
        self._append({"step": run.state.step, **metrics})

    def before_save(self, run: "Trainer") -> None:
        self._metrics.sync()

    def after_save(self, run: "Trainer", saved: TrainState) -> None:
        self._write_result(saved)
        log.info("Saved step %d.", saved.step, extra=FILE_ONLY)

    def on_end(self, run: "Trainer") -> None:
        # From the checkpoint, so that no rank has to hold the whole model.
        with replacing(self._folder.weights) as draft:
            CheckpointStore(self._folder.checkpoints).at(run.final_step).export_weights(draft)
        self._result.weights_step = run.final_step
        self._result.weights_sha256 = sha256(self._folder.weights)
        self._result.weights_size = self._folder.weights.stat().st_size

    def on_exit(self, ending: Ending | None) -> None:
        self._metrics.close()
        if ending:
            self._result.status, self._result.reason = ending
            if ending.reason == PEER_FAILED and (recorded := self._folder.read_result()):
                self._result.reason = recorded.reason or ending.reason
            self._result.record = self._metrics.digest
            self._write_result(self._state)

    def _append(self, row: Row) -> None:
        self._metrics.append(row)
        self._state.record = self._metrics.digest

    def _write_result(self, state: TrainState) -> None:
        result, attempt = self._result, self._result.legs[-1]
        result.step = attempt.last_step = state.step
        result.steps = result.steps and max(result.steps, state.step)
        attempt.peak_memory = peak_memory(on_gpu=attempt.device != "cpu")
        result.metrics = {key: value for key, value in state.metrics.items() if key != "step"}
        result.best = None
        if state.best_step is not None and state.best_value is not None:
            result.best = Best(metric=self._metric, value=state.best_value, step=state.best_step)
        result.write(self._folder.result)


class LogToConsole(Callback):
    """Shows the progress bar or its lines, and each evaluation."""

    def __init__(self, experiment: Experiment, attempt: Attempt) -> None:
        peak = peak_flops(attempt.device)
        flops = peak and flops_per_sample(experiment)
        busy = flops / (peak * attempt.nodes * attempt.devices) if peak and flops else None
        meters = Meters(partial(peak_memory, on_gpu=attempt.device != "cpu"), busy)
        self._display = Display(experiment.plan, experiment.settings.log, meters)

    def after_result(self, run: "Trainer", row: Row, is_logged: bool) -> None:
        self._display.step(row, is_logged)

    def after_eval(self, run: "Trainer", metrics: Row) -> None:
        split, step = "val" if "val/count" in metrics else "test", run.state.step
        is_best = split == "val" and run.state.best_step == step
        self._display.evaluation({"step": step, **metrics}, split, is_best)

    def on_exit(self, ending: Ending | None) -> None:
        self._display.close()


class LogToTensorBoard(Callback):
    """Gives TensorBoard each row that metrics.jsonl gets."""

    def __init__(self, logger: TensorBoardLogger) -> None:
        self._logger = logger

    def after_result(self, run: "Trainer", row: Row, is_logged: bool) -> None:
        if is_logged:
            self._logger.append(row)

    def after_eval(self, run: "Trainer", metrics: Row) -> None:
        self._logger.append({"step": run.state.step, **metrics})

    def on_exit(self, ending: Ending | None) -> None:
        if ending:
            self._logger.close()
        else:
            self._logger.abandon()


class LogToWandb(Callback):
    """Starts and ends the process that sends metrics.jsonl to W&B."""

    def __init__(self, logger: WandbLogger) -> None:
        self._logger = logger

    def after_result(self, run: "Trainer", row: Row, is_logged: bool) -> None:
        # Not sooner, so that a mistake which the first step reveals leaves no run in W&B.
        self._logger.start()

    def on_exit(self, ending: Ending | None) -> None:
        if ending:
            self._logger.finish(ending.status)
        else:
            self._logger.abandon()


class Upload(Callback):
    """Sends each checkpoint to `checkpoint.copy_to` and to the Hub, in the background."""

    def __init__(self, remotes: Remotes) -> None:
        self._remotes = remotes
        remotes.start()

    def after_save(self, run: "Trainer", saved: TrainState) -> None:
        self._remotes.saved()
