"""The training loop. Every rank runs it, and every decision in it is the same on all ranks."""

import math
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

from evenstep.data.loading import Loader, StepBatch
from evenstep.engine.engine import Engine, StepResult
from evenstep.optim.schedules import Schedule
from evenstep.runs.metrics import Row
from evenstep.runs.result import DRY_RUN, Ending, Status
from evenstep.training.evaluation import evaluate
from evenstep.training.experiment import Experiment
from evenstep.training.inspection import Inspector
from evenstep.training.progress import Progress
from evenstep.training.recorder import Recorder
from evenstep.training.saving import Saver
from evenstep.training.timing import Timing


@dataclass
class Loop:
    experiment: Experiment
    engine: Engine
    loader: Loader
    progress: Progress
    timing: Timing
    recorder: Recorder
    saver: Saver
    inspector: Inspector

    def __post_init__(self) -> None:
        self.settings, self.plan = self.experiment.settings, self.experiment.plan
        self.schedule = Schedule(self.settings.scheduler, self.settings.peak_lr, self.plan)

    def run(self) -> Ending:
        ending = self.train()
        self.saver.wait()
        return ending or self.finish()

    def dry_run(self) -> Ending:
        with (
            closing(self.experiment.batches(self.loader, self.progress)) as batches,
            self.inspector.step(self.progress) as statistics,
        ):
            self.engine.train_step(next(batches).micro_batches, self.progress.step, 0, statistics)
        return Ending(Status.PAUSED, DRY_RUN)

    def train(self) -> Ending | None:
        """A new run and a resumed one enter alike: at a step boundary, with `progress` restored."""
        progress = self.progress
        with closing(self.experiment.batches(self.loader, progress)) as batches:
            while True:
                if self.validation_is_due():
                    self.validate()

                pause, save = self.timing.agree(progress)
                if pause or save or self.must_save():
                    self.saver.save(progress)
                self.saver.poll()
                if self.is_complete():
                    return None
                if pause:
                    return Ending(Status.PAUSED, pause)

                if divergence := self.take_step(batches).divergence:
                    return Ending(Status.DIVERGED, divergence)

    def take_step(self, batches: Iterator[StepBatch]) -> StepResult:
        progress, started = self.progress, time.perf_counter()
        lr = self.schedule.rate(progress.step, progress.plateau.drops)
        with self.inspector.step(progress) as statistics:
            batch = next(batches)
            result = self.engine.train_step(batch.micro_batches, progress.step, lr, statistics)
        progress.advance(batch.global_size, batch.end, time.perf_counter() - started)

        row = {
            "step": progress.step,
            "train/loss": result.loss,
            "train/grad_norm": result.grad_norm,
            "train/lr": lr,
            **{f"train/{name}": value for name, value in result.extras.items()},
            "samples": progress.samples,
            "epoch": self.epochs_done(),
            "seconds": progress.seconds,
        }
        is_last = self.is_at_end() or result.divergence is not None
        must_keep = is_last or self.timing.log_is_due(progress) or self.may_stop_early()
        self.recorder.step(progress, row, must_keep, result.overflowed)
        return result

    def epochs_done(self) -> float:
        epoch, cursor = self.plan.epoch, self.progress.cursor
        if epoch.fixed_steps:
            return self.progress.step / epoch.fixed_steps
        return cursor.epoch + cursor.offset / (epoch.samples or math.inf)

    def must_save(self) -> bool:
        progress = self.progress
        if progress.step == progress.first_step and self.settings.checkpoint.at_start:
            return True
        return self.is_complete() or progress.best_step == progress.step

    def validation_is_due(self) -> bool:
        step = self.progress.step
        if not self.plan.data.has_val or self.progress.validated_step == step:
            return False
        if self.timing.pause_at is not None and step >= self.timing.pause_at:
            return True
        return self.settings.eval.at_start if step == self.progress.first_step else self.is_judged()

    def is_judged(self) -> bool:
        """Whether a validation here counts for the best, early stopping and a plateau.

        A baseline and a search's look do not, since they must not change the result.
        """
        progress = self.progress
        is_regular = self.plan.eval_every.ends_at(progress.step, progress.ended_epoch)
        is_regular = is_regular and progress.step >= self.plan.eval_after
        return (is_regular or self.is_at_end()) and progress.step > progress.first_step

    def validate(self) -> None:
        """If a signal cuts it short, it stays due, and the resumed run starts with it."""
        turn = self.progress.judged_validations if self.settings.eval.rotate else 0
        if metrics := self.evaluate("val", turn):
            self.progress.validated_step = self.progress.step
            if self.is_judged():
                self.progress.judge(metrics[self.settings.eval.metric], self.settings)
            self.recorder.evaluation(self.progress, "val", metrics)

    def evaluate(self, split: str, turn: int = 0) -> Row | None:
        return evaluate(self.experiment, self.engine, self.loader, split, self.timing.signal, turn)

    def may_stop_early(self) -> bool:
        """Whether the validation that comes next could be the last."""
        is_last_chance = self.progress.stale_validations + 1 == self.settings.eval.patience
        return is_last_chance and self.is_judged()

    def has_stopped_early(self) -> bool:
        return self.progress.stale_validations == self.settings.eval.patience

    def is_at_end(self) -> bool:
        return self.plan.is_over(self.progress.step, self.progress.cursor.epoch)

    def is_complete(self) -> bool:
        return (self.is_at_end() and not self.validation_is_due()) or self.has_stopped_early()

    def finish(self) -> Ending:
        # No later training loss would reveal a last update that went wrong.
        if not self.engine.weights_are_finite():
            return Ending(Status.DIVERGED, "the final weights are not finite")
        if not math.isfinite(loss := self.progress.metrics.get("val/loss", 0.0)):
            return Ending(Status.DIVERGED, f"the final validation loss is {loss}")
        if self.plan.data.test != 0:
            if not (metrics := self.evaluate("test")):
                return Ending(Status.PAUSED, self.timing.agree(self.progress).pause)
            self.recorder.evaluation(self.progress, "test", metrics)
        self.recorder.save_final_weights(self.progress.step)
        if self.has_stopped_early():
            metric, patience = self.settings.eval.metric, self.settings.eval.patience
            return Ending(Status.FINISHED, f"no better {metric} within eval.patience={patience}")
        return Ending(Status.FINISHED)
