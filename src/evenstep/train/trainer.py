"""The training loop: the order in which a run validates, saves, stops and takes its steps.

Every rank runs it, and every decision in it is the same on all ranks.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

from evenstep.checkpoint.store import CheckpointStore
from evenstep.config.plan import Interval, token_budget
from evenstep.data.loader import Loader, StepBatch
from evenstep.data.splits import could_be_ragged, ragged_message
from evenstep.data.streams import Stream
from evenstep.engine.engine import Engine, PendingResult
from evenstep.errors import UsageError
from evenstep.optim.schedules import Schedule
from evenstep.runs.metrics import Row
from evenstep.runs.result import AT_RUNG, DRY_RUN, Ending, Status
from evenstep.train.callbacks.base import Callback, Hooks
from evenstep.train.checkpointing import Checkpointer
from evenstep.train.evaluation import evaluate, recompute_batch_norm
from evenstep.train.experiment import Experiment
from evenstep.train.logbook import Logbook, Numbers
from evenstep.train.state import TrainState, as_cost
from evenstep.train.step import Step

log = logging.getLogger(__name__)


class PauseRequests(NamedTuple):
    """What a launcher tells the trainer about when to pause."""

    started: float
    """The monotonic time from which `train.stop_after` counts."""
    signal: Callable[[], str | None]
    """Returns the name of a signal that has reached this rank."""
    rung: int | None
    """The step at which a search wants to compare this run with others."""


class Trainer:
    """Trains a restored model until the run ends or pauses. Callbacks get it as `run`."""

    def __init__(
        self,
        experiment: Experiment,
        engine: Engine,
        loader: Loader,
        state: TrainState,
        callbacks: Sequence[Callback],
        requests: PauseRequests,
        store: CheckpointStore,
        is_resumed: bool,
    ) -> None:
        self.experiment, self.engine, self.loader, self.state = experiment, engine, loader, state
        self.settings, self.plan, self.world = experiment.settings, experiment.plan, engine.world
        self.hooks, self._requests = Hooks(callbacks, self), requests
        self.checkpointer = Checkpointer(experiment, engine, store, self.hooks, state, is_resumed)
        self.schedule = Schedule(self.settings.scheduler, self.settings.peak_lr, self.plan)
        if state.step == state.first_step:
            state.begin(self.plan.epoch)

        self.is_at_end = self.plan.is_over(state.step, state.cursor.epoch, state.samples)
        self.logs_this_step = False
        """Whether the step just taken goes into the logs. `after_step` may turn it on."""
        self.final_step = state.step
        """In `on_end`, the step whose weights are the run's result."""
        self._stop_reason: str | None = None
        self._logbook, self._is_resumed = Logbook(state), is_resumed
        self._queued: list[_QueuedStep] = []
        self._log_timer = _Timer(self.plan.log_every)
        self._save_timer = _Timer(self.plan.checkpoint_every)
        self._resumed_step, self._resumed_epoch = state.step, state.cursor.epoch
        self._batch_norm_step = state.first_step
        self._could_be_ragged = could_be_ragged(self.settings, experiment.data)

    @property
    def step(self) -> int:
        """The steps done."""
        return self.state.step

    def log(self, name: str, value: object) -> None:
        """Records a number in metrics.jsonl, or an image, a text or a histogram beside it."""
        self._logbook.add(name, value)

    def run(self) -> Ending:
        """Trains from where `state` stands, and returns why it has stopped."""
        with closing(self.checkpointer):
            self.hooks.on_start()
            if self._is_resumed or self.settings.inspect.dry_run:
                self._logbook.take()  # Only the start from which the run trains is recorded.
            self._record(self._take_logged(), self.step)
            with closing(self.experiment.batches(self.loader, self.state)) as batches:
                ending = (
                    self.dry_run(batches) if self.settings.inspect.dry_run else self.loop(batches)
                )
            self.checkpointer.wait()
            return ending or self.finish()

    def loop(self, batches: Iterator[StepBatch]) -> Ending | None:
        """Takes steps, and returns None when all are done, or else the pause or the divergence.

        A new run and a resumed one enter alike: between two steps.
        """
        state, settings, rung = self.state, self.settings, self._requests.rung
        while True:
            is_start = state.step == state.first_step
            is_at_rung = rung is not None and state.step >= rung

            # Validate. One that a signal cuts short stays due, for the resumed run.
            is_due = settings.eval.at_start if is_start else self.is_regular_validation()
            is_due = (is_due or is_at_rung) and state.validated_step != state.step
            is_validated = True
            if is_due and self.plan.scored("val"):
                if divergence := self.read_results():
                    return divergence
                is_validated = self.validate()

            # Save.
            pause, save = self.vote_on_pause_and_save(is_at_rung)
            is_done = self._stop_reason is not None or (self.is_at_end and is_validated)
            is_best = state.best_step == state.step
            if save or pause or is_done or is_best or (is_start and settings.checkpoint.at_start):
                if divergence := self.read_results():
                    return divergence
                self.refresh_batch_norm()
                self.checkpointer.save(state)
            self.checkpointer.poll()

            # Stop.
            if is_done:
                return None
            if pause:
                return Ending(Status.PAUSED, pause)

            # Step. On a GPU, its loss is read only once the next step has been queued.
            self.train_step(batches)
            if divergence := self.read_results(but_the_last=self.engine.runs_ahead):
                return divergence

    def train_step(self, batches: Iterator[StepBatch]) -> None:
        """Lets the task take a step on the next global batch, and counts it."""
        state, started = self.state, time.perf_counter()
        lr = self.schedule.rate(state.step, state.plateau.drops)
        self.hooks.before_step()
        batch = next(batches)
        result = Step(self, batch, lr).take()

        length = self._tokens_per_sample(batch)
        state.advance(batch.global_size, length, batch.end, time.perf_counter() - started)
        row = {"step": state.step, "train/lr": lr, **state.counts(self.plan.epoch)}
        state.epochs = row["epoch"] if self.plan.epoch.fixed_steps else None
        self.is_at_end = self.plan.is_over(state.step, state.cursor.epoch, state.samples)
        self.logs_this_step = self.is_at_end or self._log_timer.is_due(state)
        self.hooks.after_step()
        self._queued.append(_QueuedStep(result, row, self.logs_this_step, self._take_logged()))

    def read_results(self, but_the_last: bool = False) -> Ending | None:
        """Waits for the queued steps and reports them. If one has diverged, the run ends there."""
        state = self.state
        while len(self._queued) > but_the_last:
            step, started = self._queued.pop(0), time.perf_counter()
            result = step.result()
            state.seconds += time.perf_counter() - started
            row = {
                "step": step.row["step"],
                "train/loss": result.loss,
                "train/grad_norm": result.grad_norm,
                **step.row,
                "train/lr": result.lr,
                **{f"train/{name}": value for name, value in result.extras.items()},
                "seconds": state.seconds,
            }
            if "tokens" not in row:
                state.metrics.pop("tokens", None)
            state.metrics.update(row)
            if is_logged := step.is_logged or result.divergence is not None:
                row |= self._logbook.enter(step.numbers, int(row["step"]), beside=row)
            else:
                self._record(step.numbers, int(row["step"]))
            if result.overflowed and self.world.is_main:
                scale = result.extras["loss_scale"]
                log.info("Step %d is skipped: it overflowed at loss scale %g.", state.step, scale)
            self.hooks.after_result(row, is_logged)
            if result.divergence:
                state.step = int(row["step"])
                return Ending(Status.DIVERGED, result.divergence)
        return None

    def validate(self) -> bool:
        """Scores the validation split, and returns False if a signal has cut that short."""
        state = self.state
        self.refresh_batch_norm()
        turn = state.judged_validations if self.settings.eval.rotate else 0
        if not (metrics := self.evaluate("val", turn)):
            return False
        state.validated_step = state.step
        state.metrics.update(metrics)
        self.hooks.before_judging(metrics)
        metrics |= self._logbook.enter(self._take_logged(), state.step, beside=metrics)
        if self.cost_of(metrics) is not None:
            state.update_best(metrics, self.settings.eval)
        self.hooks.after_eval(metrics)
        self._record(self._take_logged(), state.step)
        return True

    def finish(self) -> Ending:
        """Settles the final weights, and scores them on the test split."""
        state = self.state
        # No later training loss would reveal a last update that went wrong.
        if not self.engine.weights_are_finite():
            return Ending(Status.DIVERGED, "the final weights are not finite")
        if not math.isfinite(loss := state.metrics.get(f"{self.settings.eval.split}/loss", 0.0)):
            return Ending(Status.DIVERGED, f"the final validation loss is {loss}")

        self.final_step, val = (self.settings.eval.patience and state.best_step) or state.step, {}
        if self.final_step != state.step:
            log.info("Going back to the best weights, those of step %s.", f"{self.final_step:,}")
            self.engine.end_with(self.checkpointer.best_weights(self.final_step))
            if not (val := state.best_metrics or self.evaluate("val") or {}):
                return Ending(Status.PAUSED, self._first_signal())
        if self.plan.scored("test"):
            if not (test := self.evaluate("test")):
                return Ending(Status.PAUSED, self._first_signal())
            state.metrics.update(test)
            self.hooks.after_eval(test)
        self.hooks.on_end()
        self._record(self._take_logged(), state.step)
        state.metrics.update(val)
        return Ending(Status.FINISHED, self._stop_reason)

    def dry_run(self, batches: Iterator[StepBatch]) -> Ending:
        """Takes one step at a learning rate of 0, which is neither counted nor logged."""
        self.hooks.before_step()
        Step(self, next(batches), lr=0).take()()
        self.hooks.after_step()
        return Ending(Status.PAUSED, DRY_RUN)

    def stop(self, reason: str) -> None:
        """Finishes the run before its next step. To be called on all ranks."""
        self._stop_reason = reason

    def is_regular_validation(self) -> bool:
        """Whether `eval.every` or the run's end asks for a validation at this step."""
        state = self.state
        is_regular = self.plan.eval_every.ends_at(state.step, state.ended_epoch)
        is_regular = is_regular and state.step >= self.plan.eval_after
        return (is_regular or self.is_at_end) and state.step > state.first_step

    def cost_of(self, metrics: Row) -> float | None:
        """Returns `eval.metric` as a cost, of which less is better, if it may steer the run.

        A test, a baseline and a validation that only a search asked for must change nothing.
        """
        if self.settings.eval.metric in metrics and self.is_regular_validation():
            return as_cost(metrics[self.settings.eval.metric], self.settings.eval)
        return None

    def evaluate(self, split: str, turn: int = 0) -> Row | None:
        """Returns a split's metrics, or None if a signal has cut the evaluation short."""
        signal = self._requests.signal
        return evaluate(self.experiment, self.engine, self.loader, split, signal, turn)

    def refresh_batch_norm(self) -> None:
        """Fits batch norm to the weights that a schedule-free optimizer hands out, once a step."""
        if self.engine.has_stale_batch_norm and self._batch_norm_step != self.state.step:
            self._batch_norm_step = self.state.step
            recompute_batch_norm(self.experiment, self.engine, self.loader)

    def vote_on_pause_and_save(self, is_at_rung: bool) -> tuple[str | None, bool]:
        """Returns the reason to pause, if any, and whether `checkpoint.every` has come round.

        Clocks and signals differ between ranks, so what one rank sees counts for all.
        """
        state, limit = self.state, self.plan.stop_after
        steps, epochs = state.step - self._resumed_step, state.cursor.epoch - self._resumed_epoch
        is_over = (
            steps >= (limit.steps or math.inf)
            or epochs >= (limit.epochs or math.inf)
            or (
                limit.seconds is not None
                and time.monotonic() - self._requests.started >= limit.seconds
            )
        )
        # Neither comes before the first step, so that every attempt makes progress.
        is_signalled, is_over, save = self.world.anyone(
            self._requests.signal() is not None,
            steps > 0 and is_over,
            steps > 0 and self._save_timer.is_due(state),
        )
        if is_signalled:
            return self._first_signal(), save
        return AT_RUNG if is_at_rung else "train.stop_after" if is_over else None, save

    def _take_logged(self) -> Numbers:
        """Hands on the media that have been logged, and returns the numbers."""
        numbers, media = self._logbook.take()
        for name, value in media.items():
            self.hooks.on_media(name, value)
        return numbers

    def _record(self, numbers: Numbers, step: int) -> None:
        """Gives logged numbers a row of their own."""
        if numbers:
            self.hooks.on_log({"step": step, **self._logbook.enter(numbers, step)})

    def _first_signal(self) -> str:
        return next(filter(None, self.world.gather(self._requests.signal())))

    def _tokens_per_sample(self, batch: StepBatch) -> int | None:
        """Returns the tokens in each of a step's samples, or None if they are not the plan's."""
        length, state = self.plan.data.tokens_per_sample, self.state
        if not self._could_be_ragged or state.tokens is None:
            return length
        if not self.world.anyone(batch.lengths != {length})[0]:
            return length
        is_stream = isinstance(self.experiment.data.splits["train"], Stream)
        budget = token_budget(self.settings)
        if budget and is_stream and state.start:  # Only the start of a stream was checked.
            raise UsageError(ragged_message(budget))
        return None


class _QueuedStep(NamedTuple):
    """A step that is queued on the device, whose loss has not been read yet."""

    result: PendingResult
    row: Row
    is_logged: bool
    numbers: Numbers


class _Timer:
    """Tells when an interval, in steps, epochs or seconds, has come round."""

    def __init__(self, interval: Interval) -> None:
        self._interval, self._last = interval, time.monotonic()

    def is_due(self, state: TrainState) -> bool:
        if self._interval.seconds and time.monotonic() - self._last >= self._interval.seconds:
            self._last = time.monotonic()
            return True
        return self._interval.ends_at(state.step, state.ended_epoch)
