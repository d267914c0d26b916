"""The arithmetic of a run: every count of steps, from the settings and the size of the data."""

import math
from dataclasses import dataclass
from fractions import Fraction

from evenstep.config.degrees import limits_in
from evenstep.config.duration import Duration, Unit
from evenstep.config.layout import Layout, make_layout
from evenstep.config.schedulers import InverseSqrt, Phases, Scheduler, Step, WarmupStableDecay
from evenstep.config.settings import Settings
from evenstep.errors import UsageError


@dataclass(frozen=True)
class DataSize:
    train: int
    val: int = 0
    test: int = 0
    tokens_per_sample: int | None = None


@dataclass(frozen=True)
class Interval:
    """In steps, in wall time, or neither: never."""

    steps: int | None = None
    seconds: float | None = None


@dataclass(frozen=True)
class Epoch:
    """One pass over the training data, and the conversion of durations that follows from it."""

    samples: int
    batch: int
    tokens_per_sample: int | None

    @property
    def steps(self) -> int:
        return -(-self.samples // self.batch)

    def count_steps(self, key: str, duration: Duration, run_steps: int = 0) -> int:
        """The fewest steps, from the start of the run, that cover `duration`."""
        match duration.unit:
            case Unit.STEPS:
                return math.ceil(duration.amount)
            case Unit.PERCENT:
                return math.ceil(duration.amount * run_steps / 100)
            case Unit.EPOCHS:
                return math.ceil(duration.amount * self.steps)
            case Unit.SAMPLES:
                return self._steps_to_see(duration.amount)
            case Unit.TOKENS if self.tokens_per_sample:
                return self._steps_to_see(duration.amount / self.tokens_per_sample)
        raise UsageError(
            f"{key}={duration}: the samples of this data are not token sequences of one length. "
            "Use steps, epochs or samples."
        )

    def _steps_to_see(self, samples: Fraction) -> int:
        epochs, rest = divmod(samples, self.samples)
        return epochs * self.steps + math.ceil(rest / self.batch)


@dataclass(frozen=True)
class Plan:
    data: DataSize
    epoch: Epoch
    layout: Layout
    steps: int
    warmup_steps: int
    schedule_steps: tuple[int, ...]
    """The scheduler's own lengths: its timescale, decay, milestones, interval or phases."""
    eval_every: int | None
    log_every: Interval
    checkpoint_every: Interval
    stop_after: Interval

    def numbers(self) -> dict[str, int]:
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
    epoch = _make_epoch(settings, data)
    steps = epoch.count_steps("train.duration", settings.train.duration)

    def interval(key: str, duration: Duration | None) -> Interval:
        if duration is None:
            return Interval()
        if duration.is_wall_time:
            return Interval(seconds=float(duration.amount))
        return Interval(steps=epoch.count_steps(key, duration, steps))

    if settings.validation_steers and not data.val:
        key = f"eval.patience={settings.eval.patience}" if settings.eval.patience else None
        raise UsageError(f"{key or 'scheduler=plateau'} needs a val split. Add one to the data.")
    warmup = epoch.count_steps("scheduler.warmup", settings.scheduler.warmup, steps)
    return Plan(
        data=data,
        epoch=epoch,
        layout=layout,
        steps=steps,
        warmup_steps=warmup,
        schedule_steps=_schedule_steps(settings.scheduler, epoch, steps, warmup),
        eval_every=interval("eval.every", settings.eval.every).steps,
        log_every=interval("log.every", settings.log.every),
        checkpoint_every=interval("checkpoint.every", settings.checkpoint.every),
        stop_after=interval("train.stop_after", settings.train.stop_after),
    )


def _make_epoch(settings: Settings, data: DataSize) -> Epoch:
    batch, remainder = settings.train.batch_size, settings.train.remainder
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


def _schedule_steps(scheduler: Scheduler, epoch: Epoch, steps: int, warmup: int) -> tuple[int, ...]:
    def count(key: str, duration: Duration) -> int:
        return epoch.count_steps(f"scheduler.{key}", duration, steps)

    match scheduler:
        case InverseSqrt(timescale=timescale):
            return (count("timescale", timescale) if timescale else warmup or 10_000,)
        case WarmupStableDecay():
            decay = count("decay", scheduler.decay)
            if warmup + decay > steps:
                raise UsageError(
                    f"scheduler.warmup={scheduler.warmup} and scheduler.decay={scheduler.decay} "
                    f"take {warmup:,} + {decay:,} steps, and the run has {steps:,}. Shorten one."
                )
            return (decay,)
        case Step(every=Duration() as every):
            return (count("every", every),)
        case Step():
            milestones = scheduler.milestones or map(Duration.parse, ("50%", "75%"))
            return tuple(sorted(count("milestones", milestone) for milestone in milestones))
        case Phases():
            lengths = [count("phases", p.duration) for p in scheduler.phases if p.duration]
            if len(lengths) < len(scheduler.phases):
                lengths.append(max(1, steps - warmup - sum(lengths)))
            return tuple(lengths)
    return ()
