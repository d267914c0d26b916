"""The training loop. Every rank runs it, and every decision in it is the same on all ranks."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from evenstep.config.plan import token_budget
from evenstep.data.loader import Loader, StepBatch
from evenstep.data.splits import could_be_ragged, ragged_message
from evenstep.data.streams import Stream
from evenstep.engine.engine import Engine
from evenstep.engine.step import PendingResult
from evenstep.errors import UsageError
from evenstep.optim.schedules import Schedule
from evenstep.runs.metrics import Row
from evenstep.runs.result import DRY_RUN, Ending, Status
from evenstep.train.evaluation import evaluate, recompute_batch_norm
from evenstep.train.experiment import Experiment
from evenstep.train.inspection import Inspector
from evenstep.train.recorder import Recorder
from evenstep.train.saving import Saver
from evenstep.train.state import TrainState
from evenstep.train.timing import Timing

log = logging.getLogger(__name__)


class _Step(NamedTuple):
    """One that the device may still be working on."""

    result: PendingResult
    row: Row
    must_keep: bool


@dataclass
class Trainer:
    experiment: Experiment
    engine: Engine
    loader: Loader
    progress: TrainState
    timing: Timing
    recorder: Recorder
    saver: Saver
    inspector: Inspector

    def __post_init__(self) -> None:
        self.settings, self.plan = self.experiment.settings, self.experiment.plan
        self.schedule = Schedule(self.settings.scheduler, self.settings.peak_lr, self.plan)
        self.under_way: list[_Step] = []
        self.could_be_ragged = could_be_ragged(self.settings, self.experiment.data)
        self.token_budget = token_budget(self.settings)
        self.norms_step = self.progress.first_step
        if self.progress.step == self.progress.first_step:
            self.progress.begin(self.plan.epoch)

    def run(self) -> Ending:
        ending = self.train()
        self.saver.wait()
        return ending or self.finish()

    def dry_run(self) -> Ending:
        with (
            closing(self.experiment.batches(self.loader, self.progress)) as batches,
            self.inspector.step(self.progress) as statistics,
        ):
            self.engine.train_step(next(batches).micro_batches, self.progress.step, 0, statistics)()
        return Ending(Status.PAUSED, DRY_RUN)

    def train(self) -> Ending | None:
        """A new run and a resumed one enter alike: at a step boundary, with `progress` restored."""
        progress = self.progress
        with closing(self.experiment.batches(self.loader, progress)) as batches:
            while True:
                if self.validation_is_due():
                    if divergence := self.record_steps():
                        return divergence
                    self.validate()

                pause, save = self.timing.agree(progress)
                if pause or save or self.must_save():
                    if divergence := self.record_steps():
                        return divergence
                    self.refresh_batch_norm()
                    self.saver.save(progress)
                self.saver.poll()
                if self.is_complete():
                    return None
                if pause:
                    return Ending(Status.PAUSED, pause)

                self.take_step(batches)
                if divergence := self.record_steps(but_the_last=self.engine.runs_ahead):
                    return divergence

    def take_step(self, batches: Iterator[StepBatch]) -> None:
        progress, started = self.progress, time.perf_counter()
        lr = self.schedule.rate(progress.step, progress.plateau.drops)
        with self.inspector.step(progress) as statistics:
            batch = next(batches)
            result = self.engine.train_step(batch.micro_batches, progress.step, lr, statistics)
        length = self.length_of(batch)
        progress.advance(batch.global_size, length, batch.end, time.perf_counter() - started)

        row = {"step": progress.step, "train/lr": lr, "samples": progress.samples}
        if progress.tokens is not None:
            row["tokens"] = progress.tokens
        row["epoch"] = self.epochs_done()
        progress.epochs = row["epoch"] if self.plan.epoch.fixed_steps else None
        must_keep = self.is_at_end() or self.timing.log_is_due(progress) or self.may_stop_early()
        self.under_way.append(_Step(result, row, must_keep))

    def length_of(self, batch: StepBatch) -> int | None:
        """Returns the tokens in each of a step's samples, or None if they are not the plan's."""
        length, progress = self.plan.data.tokens_per_sample, self.progress
        if not self.could_be_ragged or progress.tokens is None:
            return length
        if not self.engine.world.anyone(batch.lengths != {length})[0]:
            return length
        is_stream = isinstance(self.experiment.data.splits["train"], Stream)
        if self.token_budget and is_stream and progress.start:  # Only its start was checked.
            raise UsageError(ragged_message(self.token_budget))
        return None

    def record_steps(self, but_the_last: bool = False) -> Ending | None:
        """Waits for their results. If one has diverged, the run ends there."""
        progress = self.progress
        while len(self.under_way) > but_the_last:
            step, started = self.under_way.pop(0), time.perf_counter()
            result = step.result()
            progress.seconds += time.perf_counter() - started
            row = {
                "step": step.row["step"],
                "train/loss": result.loss,
                "train/grad_norm": result.grad_norm,
                **step.row,
                **{f"train/{name}": value for name, value in result.extras.items()},
                "seconds": progress.seconds,
            }
            must_keep = step.must_keep or result.divergence is not None
            self.recorder.step(progress, row, must_keep, result.overflowed)
            if result.divergence:
                progress.step = int(row["step"])
                return Ending(Status.DIVERGED, result.divergence)
        return None

    def epochs_done(self) -> float:
        epoch, cursor = self.plan.epoch, self.progress.cursor
        if epoch.fixed_steps:
            return (self.progress.step + epoch.lead) / epoch.fixed_steps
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
        self.refresh_batch_norm()
        turn = self.progress.judged_validations if self.settings.eval.rotate else 0
        if metrics := self.evaluate("val", turn):
            self.progress.validated_step = self.progress.step
            if self.is_judged():
                self.progress.judge(metrics, self.settings)
            self.recorder.evaluation(self.progress, "val", metrics)

    def evaluate(self, split: str, turn: int = 0) -> Row | None:
        return evaluate(self.experiment, self.engine, self.loader, split, self.timing.signal, turn)

    def refresh_batch_norm(self) -> None:
        """A schedule-free optimizer hands out other weights than those that batch norm has seen."""
        if self.engine.has_stale_batch_norm and self.norms_step != self.progress.step:
            self.norms_step = self.progress.step
            recompute_batch_norm(self.experiment, self.engine, self.loader)

    def may_stop_early(self) -> bool:
        """Whether the validation that comes next could be the last."""
        is_last_chance = self.progress.stale_validations + 1 == self.settings.eval.patience
        return is_last_chance and self.is_judged()

    def has_stopped_early(self) -> bool:
        return self.progress.stale_validations == self.settings.eval.patience

    def is_at_end(self) -> bool:
        progress = self.progress
        return self.plan.is_over(progress.step, progress.cursor.epoch, progress.samples)

    def is_complete(self) -> bool:
        return (self.is_at_end() and not self.validation_is_due()) or self.has_stopped_early()

    def finish(self) -> Ending:
        # No later training loss would reveal a last update that went wrong.
        if not self.engine.weights_are_finite():
            return Ending(Status.DIVERGED, "the final weights are not finite")
        if not math.isfinite(loss := self.progress.metrics.get("val/loss", 0.0)):
            return Ending(Status.DIVERGED, f"the final validation loss is {loss}")
        progress = self.progress
        step = progress.best_step if self.settings.eval.patience else None
        step, val = step or progress.step, {}
        if step != progress.step:
            log.info("Going back to the best weights, those of step %s.", f"{step:,}")
            self.engine.end_with(self.saver.weights_at(step))
            if not (val := progress.best_metrics or self.evaluate("val") or {}):
                return Ending(Status.PAUSED, self.timing.agree(progress).pause)
        if self.plan.data.test != 0:
            if not (metrics := self.evaluate("test")):
                return Ending(Status.PAUSED, self.timing.agree(progress).pause)
            self.recorder.evaluation(progress, "test", metrics)
        self.recorder.save_final_weights(step)
        progress.metrics.update(val)
        if self.has_stopped_early():
            metric, patience = self.settings.eval.metric, self.settings.eval.patience
            return Ending(Status.FINISHED, f"no better {metric} within eval.patience={patience}")
        return Ending(Status.FINISHED)
