"""An epoch, and the steps that a duration in any unit comes to."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

from evenstep.config.duration import Duration, Unit
from evenstep.config.settings import Settings
from evenstep.errors import UsageError


@dataclass(frozen=True)
class Start:
    """What the run that this one goes on from had done, perhaps at another batch or context."""

    step: int = 0
    samples: int = 0
    tokens: int | None = 0
    """None if they were not counted."""
    passes: int = 0
    offset: int = 0
    """Samples into the pass that was under way."""
    skipped_passes: float = 0.0
    """How far `train.skip` had moved that position."""
    epochs: float | None = None
    """Only where an epoch was not one pass."""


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
    start: Start = Start()
    first_offset: int = 0
    """Samples into a pass at which this run's first step begins."""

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
        """Returns the fewest of this run's steps that cover `duration`, from a pass's start."""
        match duration.unit:
            case Unit.STEPS:
                return math.ceil(duration.amount)
            case Unit.PERCENT if run_steps:
                return math.ceil(duration.amount * run_steps / 100)
            case Unit.EPOCHS if self.steps:
                return math.ceil(duration.amount * self.steps)
            case Unit.PERCENT | Unit.EPOCHS:
                raise unknown_length(f"{key}={duration}", key)
            case Unit.SAMPLES:
                return self._steps_to_see(duration.amount)
            case Unit.TOKENS if self.tokens_per_sample:
                return self._steps_to_see(duration.amount / self.tokens_per_sample)
        raise UsageError(
            f"{key}={duration}: the samples of this data are not token sequences of one length. "
            "Use steps, epochs or samples."
        )

    def step_after(
        self, key: str, duration: Duration, run_steps: int | None = None, since: int = 0
    ) -> int:
        """Returns the step at which `duration` has passed, counted from step `since`.

        The steps before `start` count for what they held when they were taken.
        """
        length, first = self.count_steps(key, duration, run_steps), self.start.step
        if since >= first or (done := self.done(duration.unit)) is None:
            return since + length
        wanted = done * since / first + duration.amount
        if wanted <= done:
            return math.ceil(first * wanted / done) if wanted else 0
        if duration.unit is Unit.EPOCHS:
            return first + self.count_steps(key, replace(duration, amount=wanted - done))
        each = self.tokens_per_sample if duration.unit is Unit.TOKENS else 1
        return first + self._further_steps((wanted - done) / (each or 1))

    def done(self, unit: Unit) -> Fraction | None:
        """Returns how much was done before `start`, or None if its steps were like this run's."""
        start, alike = self.start, self.samples_in(self.start.step)
        if unit is Unit.EPOCHS and self.steps and self.lead:
            return Fraction(start.step + self.lead, self.steps)
        if unit is Unit.SAMPLES and start.samples != alike:
            return Fraction(start.samples)
        is_counted = unit is Unit.TOKENS and start.tokens is not None
        if is_counted and start.tokens != alike * (self.tokens_per_sample or 0):
            return Fraction(start.tokens or 0)
        return None

    @cached_property
    def lead(self) -> int:
        """How many more of this run's steps the epochs before `start` would have taken."""
        start = self.start
        if self.fixed_steps and start.epochs is not None:
            return round(start.epochs * self.fixed_steps) - start.step
        if self.fixed_steps or not self.pass_steps:
            return 0
        passes = self.passes_at(start.passes, start.offset) - start.skipped_passes
        return round(passes * self.pass_steps) - start.step

    def passes_at(self, passes: int, offset: int) -> float:
        """Returns a position in the data as passes, in each of which every step weighs the same."""
        if not self.samples or not self.pass_steps:
            return passes
        return passes + 1 - max(0, -(-(self.samples - offset) // self.batch)) / self.pass_steps

    def _further_steps(self, samples: Fraction) -> int:
        """Returns the fewest steps after `start` that hold so many samples."""
        steps, offset = 0, self.first_offset
        if self.restart_every:  # The epoch that is under way is cut short.
            for steps in range(1, (-(self.start.step + self.lead) % self.restart_every) + 1):
                size = min(self.batch, self.samples - offset) if self.samples else self.batch
                samples, offset = samples - size, (offset + size) % (self.samples or 1)
                if samples <= 0:
                    return steps
        elif offset and self.samples:
            rest = min(samples, Fraction(self.samples - offset))
            steps, samples = math.ceil(rest / self.batch), samples - rest
        return steps + self._steps_to_see(samples)

    def samples_to_reach(self, duration: Duration) -> int | None:
        """Returns the run's samples, if short batches of an uncounted stream may add steps."""
        if self.samples or duration.unit not in (Unit.SAMPLES, Unit.TOKENS):
            return None
        if duration.unit is Unit.SAMPLES:
            return math.ceil(duration.amount)
        if self.start.tokens is None or not self.tokens_per_sample:
            return None
        rest = (duration.amount - self.start.tokens) / self.tokens_per_sample
        return self.start.samples + math.ceil(rest)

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


def make_epoch(settings: Settings, size: int | None, tokens_per_sample: int | None) -> Epoch:
    batch, remainder = settings.train.batch_size, settings.train.remainder
    if size is None:
        return Epoch(None, batch, tokens_per_sample)
    left_over = size % batch
    if remainder == "error" and left_over:
        raise UsageError(
            f"train.remainder=error: {size:,} samples at train.batch_size={batch} leave a "
            f"last batch of {left_over}. Change the batch size, or use keep or drop."
        )
    if remainder == "drop" and size < batch:
        raise UsageError(
            f"train.remainder=drop: all {size:,} samples would be dropped at "
            f"train.batch_size={batch}. Lower the batch size, or use train.remainder=keep."
        )
    samples = size - left_over if remainder == "drop" else size
    return Epoch(samples, batch, tokens_per_sample)


def unknown_length(setting: str, key: str) -> UsageError:
    return UsageError(
        f"{setting} needs the length of the stream, which is unknown. Set "
        f"train.samples_per_epoch, or give {key} in steps."
    )
