"""The arithmetic of a run: every count of steps, from the settings and the size of the data."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

from evenstep.config.degrees import limits_in
from evenstep.config.duration import Duration, Unit
from evenstep.config.layout import Layout, make_layout
from evenstep.config.schedulers import (
    Constant,
    Finite,
    InverseSqrt,
    Phases,
    Plateau,
    Scheduler,
    Step,
    WarmupStableDecay,
)
from evenstep.config.settings import Settings
from evenstep.errors import UsageError


@dataclass(frozen=True)
class DataSize:
    """None is the size of a stream that has not been counted."""

    train: int | None
    val: int | None = 0
    test: int | None = 0
    tokens_per_sample: int | None = None

    @property
    def has_val(self) -> bool:
        return self.val != 0


@dataclass(frozen=True)
class Interval:
    """In steps, in wall time, in epochs of unknown length, or none of them: never."""

    steps: int | None = None
    seconds: float | None = None
    epochs: int | None = None

    def ends_at(self, step: int, ended_epoch: int | None) -> bool:
        """`ended_epoch` counts the epochs, if this step was the last of one."""
        if self.epochs:
            return ended_epoch is not None and ended_epoch % self.epochs == 0
        return self.steps is not None and step % self.steps == 0

    def count_in(self, step: int, seconds: float, epoch: int) -> int:
        """How many have ended by then."""
        pairs = ((step, self.steps), (seconds, self.seconds), (epoch, self.epochs))
        return next((int(done // length) for done, length in pairs if length), 0)


@dataclass(frozen=True)
class Epoch:
    """Passes over the training data, and the conversion of durations that follows from them."""

    samples: int | None
    """In one pass."""
    batch: int
    tokens_per_sample: int | None
    fixed_steps: int | None = None
    """The length of an epoch, where that is not one pass."""
    restart_every: int | None = None
    """After so many steps, the rest of a pass is left out."""

    @property
    def pass_steps(self) -> int | None:
        return self.samples and -(-self.samples // self.batch)

    @property
    def steps(self) -> int | None:
        return self.fixed_steps or self.pass_steps

    @property
    def usual_batch(self) -> int:
        return min(self.batch, self.samples or self.batch)

    def count_steps(self, key: str, duration: Duration, run_steps: int | None = None) -> int:
        """The fewest steps, from the start of the run, that cover `duration`."""
        match duration.unit:
            case Unit.STEPS:
                return math.ceil(duration.amount)
            case Unit.PERCENT if run_steps:
                return math.ceil(duration.amount * run_steps / 100)
            case Unit.EPOCHS if self.steps:
                return math.ceil(duration.amount * self.steps)
            case Unit.PERCENT | Unit.EPOCHS:
                raise _unknown_length(f"{key}={duration}", key)
            case Unit.SAMPLES:
                return self._steps_to_see(duration.amount)
            case Unit.TOKENS if self.tokens_per_sample:
                return self._steps_to_see(duration.amount / self.tokens_per_sample)
        raise UsageError(
            f"{key}={duration}: the samples of this data are not token sequences of one length. "
            "Use steps, epochs or samples."
        )

    def open_ended(self, duration: Duration) -> int | None:
        """The epochs, if they are whole and their steps cannot be counted."""
        is_whole = duration.unit is Unit.EPOCHS and duration.amount.denominator == 1
        return int(duration.amount) if is_whole and self.steps is None else None

    def samples_in(self, steps: int) -> int:
        if self.restart_every and steps > self.restart_every:
            epochs, rest = divmod(steps, self.restart_every)
            return epochs * self.samples_in(self.restart_every) + self.samples_in(rest)
        passes, rest = divmod(steps, self.pass_steps) if self.pass_steps else (0, steps)
        return passes * (self.samples or 0) + rest * self.batch

    def _steps_to_see(self, samples: Fraction) -> int:
        if self.restart_every and samples > (in_epoch := self.samples_in(self.restart_every)):
            epochs, rest = divmod(samples, in_epoch)
            return epochs * self.restart_every + self._steps_to_see(rest)
        passes, rest = divmod(samples, self.samples) if self.samples else (0, samples)
        return passes * (self.pass_steps or 0) + math.ceil(rest / self.batch)


@dataclass(frozen=True)
class Plan:
    data: DataSize
    epoch: Epoch
    layout: Layout
    steps: int | None
    epochs: int | None
    """In place of `steps`, where those are known only at the end."""
    warmup_steps: int
    horizon: int | None
    """Where the schedule ends."""
    schedule_steps: tuple[int, ...]
    """The scheduler's own lengths: its timescale, decay, milestones, interval or phases."""
    skipped_steps: int | None
    calibration_steps: int
    eval_after: int
    eval_every: Interval
    log_every: Interval
    checkpoint_every: Interval
    keep_every: Interval
    summarize_every: Interval
    stop_after: Interval

    def is_over(self, step: int, epoch: int) -> bool:
        return step >= self.steps if self.steps else epoch >= (self.epochs or 0)

    def numbers(self) -> dict[str, int | None]:
        """As `evenstep plan --json` gives them."""
        return {
            "steps": self.steps,
            "steps_per_epoch": self.epoch.steps,
            "global_batch": self.epoch.batch,
            "micro_batch": self.layout.micro_batch,
            "accumulation": self.layout.accumulation,
            "data_parallel": self.layout.data_parallel,
            "warmup_steps": self.warmup_steps,
        }


def make_plan(settings: Settings, data: DataSize) -> Plan:
    layout = make_layout(settings, limits_in(settings, data.tokens_per_sample))
    data = replace(data, train=settings.train.samples_per_epoch or data.train)
    epoch, duration = _make_epoch(settings, data), settings.train.duration
    if length := settings.train.epoch_length:
        fixed = epoch.count_steps("train.epoch_length", length)
        restart_every = fixed if settings.train.restart_data else None
        epoch = replace(epoch, fixed_steps=fixed, restart_every=restart_every)
    epochs = epoch.open_ended(duration)
    steps = None if epochs else epoch.count_steps("train.duration", duration)
    if epochs and _needs_run_length(settings.scheduler):
        setting = f"scheduler={settings.scheduler.name} with train.duration={duration}"
        raise _unknown_length(setting, "train.duration")

    def count(key: str, duration: Duration | None) -> int | None:
        return None if duration is None else epoch.count_steps(key, duration, steps)

    def interval(key: str, duration: Duration | None) -> Interval:
        if duration is None:
            return Interval()
        if duration.is_wall_time:
            return Interval(seconds=float(duration.amount))
        if whole_epochs := epoch.open_ended(duration):
            return Interval(epochs=whole_epochs)
        return Interval(steps=count(key, duration))

    if settings.validation_steers and not data.has_val:
        key = f"eval.patience={settings.eval.patience}" if settings.eval.patience else None
        raise UsageError(f"{key or 'scheduler=plateau'} needs a val split. Add one to the data.")
    warmup = epoch.count_steps("scheduler.warmup", settings.scheduler.warmup, steps)
    horizon = count("scheduler.horizon", getattr(settings.scheduler, "horizon", None)) or steps
    return Plan(
        data=data,
        epoch=epoch,
        layout=layout,
        steps=steps,
        epochs=epochs,
        warmup_steps=warmup,
        horizon=horizon,
        schedule_steps=_schedule_steps(settings.scheduler, epoch, steps, warmup, horizon),
        skipped_steps=count("train.skip", settings.train.skip),
        calibration_steps=count("train.calibrate", settings.train.calibrate) or 0,
        eval_after=count("eval.after", settings.eval.after) or 0,
        eval_every=interval("eval.every", settings.eval.every),
        log_every=interval("log.every", settings.log.every),
        checkpoint_every=interval("checkpoint.every", settings.checkpoint.every),
        keep_every=interval("checkpoint.keep_every", settings.checkpoint.keep_every),
        summarize_every=interval("inspect.every", settings.inspect.every),
        stop_after=interval("train.stop_after", settings.train.stop_after),
    )


def _make_epoch(settings: Settings, data: DataSize) -> Epoch:
    batch, remainder = settings.train.batch_size, settings.train.remainder
    if data.train is None:
        return Epoch(None, batch, data.tokens_per_sample)
    left_over = data.train % batch
    if remainder == "error" and left_over:
        raise UsageError(
            f"train.remainder=error: {data.train:,} samples at train.batch_size={batch} leave a "
            f"last batch of {left_over}. Change the batch size, or use keep or drop."
        )
    if remainder == "drop" and data.train < batch:
        raise UsageError(
            f"train.remainder=drop: all {data.train:,} samples would be dropped at "
            f"train.batch_size={batch}. Lower the batch size, or use train.remainder=keep."
        )
    samples = data.train - left_over if remainder == "drop" else data.train
    return Epoch(samples, batch, data.tokens_per_sample)


def _unknown_length(setting: str, key: str) -> UsageError:
    return UsageError(
        f"{setting} needs the length of the stream, which is unknown. Set "
        f"train.samples_per_epoch, or give {key} in steps."
    )


def _needs_run_length(scheduler: Scheduler) -> bool:
    match scheduler:
        case Finite():
            return scheduler.horizon is None
        case Step():
            return not (scheduler.milestones or scheduler.every)
        case Phases():
            return scheduler.phases[-1].duration is None
    return not isinstance(scheduler, Constant | InverseSqrt | Plateau)


def _schedule_steps(
    scheduler: Scheduler, epoch: Epoch, steps: int | None, warmup: int, horizon: int | None
) -> tuple[int, ...]:
    def count(key: str, duration: Duration) -> int:
        return epoch.count_steps(f"scheduler.{key}", duration, steps)

    match scheduler:
        case InverseSqrt(timescale=timescale):
            hold = count("hold", scheduler.hold) if scheduler.hold else 0
            return count("timescale", timescale) if timescale else warmup or 10_000, hold
        case WarmupStableDecay():
            decay = count("decay", scheduler.decay)
            if horizon and warmup + decay > horizon:
                whole = "scheduler.horizon" if scheduler.horizon else "the run"
                raise UsageError(
                    f"scheduler.warmup={scheduler.warmup} and scheduler.decay={scheduler.decay} "
                    f"take {warmup:,} + {decay:,} steps, and {whole} has {horizon:,}. Shorten one."
                )
            return (decay,)
        case Step(every=Duration() as every):
            return (count("every", every),)
        case Step():
            milestones = scheduler.milestones or map(Duration.parse, ("50%", "75%"))
            return tuple(sorted(count("milestones", milestone) for milestone in milestones))
        case Phases():
            lengths = [count("phases", p.duration) for p in scheduler.phases if p.duration]
            if steps and len(lengths) < len(scheduler.phases):
                lengths.append(max(1, steps - warmup - sum(lengths)))
            return tuple(lengths)
    return ()
