"""An epoch, and the steps that a duration in any unit comes to."""

import math
from dataclasses import dataclass
from fractions import Fraction

from evenstep.config.duration import Duration, Unit
from evenstep.config.settings import Settings
from evenstep.errors import UsageError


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
                raise unknown_length(f"{key}={duration}", key)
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
