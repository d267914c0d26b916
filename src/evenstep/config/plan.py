"""The arithmetic of a run: every count of steps, from the settings and the size of the data."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from evenstep.config.degrees import limits_in
from evenstep.config.duration import Duration, Unit
from evenstep.config.epoch import Epoch, Start, make_epoch, unknown_length
from evenstep.config.fields import Section
from evenstep.config.layout import Layout, make_layout
from evenstep.config.schedule_lengths import needs_run_length, schedule_steps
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
    lead: int = 0
    """Added to the step, where the run goes on from steps of another size."""

    def ends_at(self, step: int, ended_epoch: int | None) -> bool:
        """`ended_epoch` counts the epochs, if this step was the last of one."""
        if self.epochs:
            return ended_epoch is not None and ended_epoch % self.epochs == 0
        return self.steps is not None and (step + self.lead) % self.steps == 0

    def count_in(self, step: int, seconds: float, epoch: int) -> int:
        """How many have ended by then."""
        pairs = ((step + self.lead, self.steps), (seconds, self.seconds), (epoch, self.epochs))
        return next((int(done // length) for done, length in pairs if length), 0)


@dataclass(frozen=True)
class Plan:
    data: DataSize
    epoch: Epoch
    layout: Layout
    steps: int | None
    epochs: int | None
    """In place of `steps`, where those are known only at the end."""
    samples: int | None
    """To be reached besides `steps`, which takes all of an uncounted stream's batches for full."""
    warmup_steps: int
    horizon: int | None
    """Where the schedule ends."""
    schedule_steps: tuple[int, ...]
    """The scheduler's own lengths: its timescale, decay, milestones, interval or phases."""
    drop_every: Interval
    """Of `scheduler=step`."""
    skipped_steps: int | None
    calibration_steps: int
    eval_after: int
    eval_every: Interval
    log_every: Interval
    checkpoint_every: Interval
    keep_every: Interval
    summarize_every: Interval
    stop_after: Interval

    def is_over(self, step: int, epoch: int, samples: int) -> bool:
        if samples < (self.samples or 0):
            return False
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


def make_plan(settings: Settings, data: DataSize, start: Start | None = None) -> Plan:
    layout = make_layout(settings, limits_in(settings, data.tokens_per_sample))
    data = replace(data, train=settings.train.samples_per_epoch or data.train)
    epoch = make_epoch(settings, data.train, data.tokens_per_sample)
    duration = settings.train.duration
    if length := settings.train.epoch_length:
        fixed = epoch.count_steps("train.epoch_length", length)
        restart_every = fixed if settings.train.restart_data else None
        epoch = replace(epoch, fixed_steps=fixed, restart_every=restart_every)
    if start:
        epoch = replace(epoch, start=start, first_offset=_first_offset(settings, epoch, start))
    epochs = epoch.open_ended(duration)
    steps = None if epochs else epoch.step_after("train.duration", duration)
    if epochs and needs_run_length(settings.scheduler):
        setting = f"scheduler={settings.scheduler.name} with train.duration={duration}"
        raise unknown_length(setting, "train.duration")

    def count(key: str, duration: Duration | None) -> int | None:
        return None if duration is None else epoch.count_steps(key, duration, steps)

    def point(key: str, duration: Duration | None) -> int | None:
        return None if duration is None else epoch.step_after(key, duration, steps)

    def interval(key: str, duration: Duration | None) -> Interval:
        if duration is None:
            return Interval()
        if duration.is_wall_time:
            return Interval(seconds=float(duration.amount))
        if whole_epochs := epoch.open_ended(duration):
            return Interval(epochs=whole_epochs)
        length = epoch.count_steps(key, duration, steps)
        if (done := epoch.done(duration.unit)) is None:
            return Interval(steps=length)
        number = done // duration.amount + 1
        following = epoch.step_after(key, replace(duration, amount=number * duration.amount))
        lead = number * length - min(following, epoch.start.step + length)
        return Interval(steps=length, lead=lead)

    if settings.validation_steers and not data.has_val:
        key = f"eval.patience={settings.eval.patience}" if settings.eval.patience else None
        raise UsageError(f"{key or 'scheduler=plateau'} needs a val split. Add one to the data.")
    warmup = epoch.step_after("scheduler.warmup", settings.scheduler.warmup, steps)
    horizon = point("scheduler.horizon", getattr(settings.scheduler, "horizon", None)) or steps
    return Plan(
        data=data,
        epoch=epoch,
        layout=layout,
        steps=steps,
        epochs=epochs,
        samples=epoch.samples_to_reach(duration),
        warmup_steps=warmup,
        horizon=horizon,
        schedule_steps=schedule_steps(settings.scheduler, epoch, steps, warmup, horizon),
        drop_every=interval("scheduler.every", getattr(settings.scheduler, "every", None)),
        skipped_steps=count("train.skip", settings.train.skip),
        calibration_steps=count("train.calibrate", settings.train.calibrate) or 0,
        eval_after=point("eval.after", settings.eval.after) or 0,
        eval_every=interval("eval.every", settings.eval.every),
        log_every=interval("log.every", settings.log.every),
        checkpoint_every=interval("checkpoint.every", settings.checkpoint.every),
        keep_every=interval("checkpoint.keep_every", settings.checkpoint.keep_every),
        summarize_every=interval("inspect.every", settings.inspect.every),
        stop_after=interval("train.stop_after", settings.train.stop_after),
    )


def _first_offset(settings: Settings, epoch: Epoch, start: Start) -> int:
    if not epoch.samples or not epoch.pass_steps:
        return 0
    if settings.train.skip is None:
        return start.offset if start.offset < epoch.samples else 0
    skipped = epoch.count_steps("train.skip", settings.train.skip, run_steps=1)
    return skipped % epoch.pass_steps * epoch.batch


def objections_to_start(settings: Settings, plan: Plan) -> Iterator[str]:
    start, duration = plan.epoch.start, settings.train.duration
    if start.step and plan.is_over(start.step, start.passes, start.samples):
        yield (
            f"train.duration={duration} is over at the start: init.path is at step "
            f"{start.step:,} already, after {start.samples:,} samples. Give the total length, "
            "earlier steps included."
        )
    if start.tokens is None and (budget := token_budget(settings)):
        yield (
            f"{budget}: the tokens before init.path's step {start.step:,} were not counted. Use "
            "steps, epochs or samples, or leave progress out of init.load."
        )


def token_budget(settings: Settings) -> str | None:
    """Returns the first setting that is given in tokens, with its value."""
    found = (f"{key}={d}" for key, d in _durations(settings, "") if d.unit is Unit.TOKENS)
    return next(found, None)


def _durations(value: object, key: str) -> Iterator[tuple[str, Duration]]:
    if isinstance(value, Duration):
        yield key.lstrip("."), value
    elif isinstance(value, Section | tuple):
        for name, member in value if isinstance(value, Section) else enumerate(value):
            yield from _durations(member, f"{key}.{name}")
