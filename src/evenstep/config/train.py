"""The `train`, `eval` and `compile` sections, which say how a run proceeds."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, ValidatorFunctionWrapHandler, field_validator, model_validator

from evenstep.config.duration import Duration, Unit
from evenstep.config.fields import (
    AbsolutePath,
    AddedLater,
    BadSettingError,
    Float,
    Length,
    LengthOrTime,
    LengthOrZero,
    NonNegative,
    OneLine,
    OrOff,
    Positive,
    PositiveInt,
    Section,
    Seed,
    Unhashed,
)
from evenstep.errors import UsageError, choices

# The sections that say how a run proceeds: train and eval.


_BETTER = {
    **dict.fromkeys(("loss", "perplexity", "mse", "mae", "rmse", "error"), "min"),
    **dict.fromkeys(("accuracy", "r2", "f1"), "max"),
}


class Train(Section):
    batch_size: PositiveInt
    """The global batch: samples in one optimizer step, over all devices."""
    duration: Length
    """The length of the run."""
    stop_after: Annotated[OrOff[LengthOrTime], Unhashed] = None
    """Save and pause after this much, counted from this start."""
    shuffle: bool = True
    """Unshuffled means the data's own order."""
    shuffle_window: Annotated[PositiveInt, AddedLater(10_000)] = 10_000
    """How many samples of a stream are shuffled together."""
    samples_per_epoch: Annotated[PositiveInt | None, AddedLater(None)] = None
    """The length of a stream that cannot be counted."""
    epoch_length: Annotated[Length | None, AddedLater(None)] = None
    """What counts as an epoch, such as `1000` steps, or `3epochs` for three passes over the data.
    By default one pass."""
    restart_data: Annotated[bool, AddedLater(False)] = False
    """Each such epoch starts a new pass, instead of going on where the last one stopped."""
    skip: Annotated[LengthOrZero | None, AddedLater(None)] = None
    """Start this far into the data, whatever position `init.load` brings."""
    calibrate: Annotated[OrOff[Length], AddedLater(None)] = None
    """Before the first step, feed this much data forward, for batch norm and observers."""
    data_seed: Seed | None = None
    """Seeds the order and the augmentation. By default `seed`."""
    remainder: Literal["keep", "drop", "error"] = "keep"
    """What becomes of an epoch's short last batch."""
    clip_norm: OrOff[Positive] = None
    """The largest gradient norm; `null` turns clipping off."""
    clip_norm_type: Literal["inf"] | Annotated[Float, Field(ge=1)] = 2.0
    """The order of that norm and of the logged one: a number from 1 up, or `inf`."""

    @field_validator("duration", "epoch_length")
    @classmethod
    def _check_duration(cls, duration: Duration | None) -> Duration | None:
        if duration and duration.unit is Unit.PERCENT:
            raise ValueError("this cannot be a share of the run. Write 500 (steps) or 3epochs")
        return duration

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.refuse_unless(self.epoch_length, "train.epoch_length", "restart_data")
        return self

    @field_validator("clip_norm_type", mode="wrap")
    @classmethod
    def _read_order(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate("inf" if value == math.inf else value)
        except ValueError:
            raise ValueError("write a number from 1 up, or inf") from None


class Eval(Section):
    every: Annotated[OrOff[Length], Unhashed] = None
    """How often to validate. Validation always runs at the end too."""
    after: Annotated[OrOff[Length], Unhashed] = None
    """Leave out the regular validations before this point."""
    at_start: Annotated[bool, Unhashed] = False
    """Also validate before the first step. This baseline is recorded, but is never the best."""
    max_samples: Annotated[PositiveInt | None, AddedLater(None)] = None
    """Evaluate only the first so many samples of val, and of test."""
    rotate: Annotated[bool, AddedLater(False)] = False
    """Each validation takes the next `max_samples` of val, going round, instead of the first."""
    metric: str = "val/loss"
    """Picks the best checkpoint, and drives early stopping and `scheduler=plateau`."""
    mode: Literal["auto", "min", "max"] = "auto"
    """Whether lower or higher is better. `auto` knows the usual names."""
    patience: OrOff[PositiveInt] = None
    """Stop early after this many evaluations in a row without improvement."""
    min_delta: NonNegative = 0.0
    """The least change that early stopping counts as an improvement."""

    @property
    def higher_is_better(self) -> bool:
        return (self.usual_mode() if self.mode == "auto" else self.mode) == "max"

    def usual_mode(self) -> str | None:
        return _BETTER.get(self.metric.removeprefix("val/").rpartition("_")[2])

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.metric.startswith("val/"):
            reason = f"it must be a validation metric, such as val/{self.metric.split('/')[-1]}"
            raise BadSettingError("metric", self.metric, reason)
        self.refuse_unless(self.every, "eval.every", "after")
        self.refuse_unless(
            self.max_samples and self.every, "eval.max_samples and eval.every", "rotate"
        )
        if self.patience and not self.every:
            reason = "early stopping needs evaluations during the run. Set eval.every=1epoch"
            raise BadSettingError("patience", self.patience, reason)
        if self.min_delta and not self.patience:
            reason = "only early stopping uses it. Set eval.patience"
            raise BadSettingError("min_delta", self.min_delta, reason)
        return self

    def check_metric(self, available: list[str]) -> None:
        """The check that has to wait until the task is known."""
        setting = f"eval.metric={self.metric}"
        if self.metric not in available:
            hint = choices(self.metric, available)
            raise UsageError(f"{setting}: the task has no such metric. {hint}")
        if self.mode == "auto" and not self.usual_mode():
            raise UsageError(f"{setting}: is lower or higher better? Set eval.mode to min or max.")


# The `compile` section.


class Compile(Section):
    scope: Literal["none", "blocks", "model"] = "none"
    """What `torch.compile` is applied to: `none`, each of the `blocks`, or the whole `model`."""
    backend: OneLine = "inductor"
    mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = (
        "default"
    )
    """Inductor's presets. On GPUs, `reduce-overhead` and `max-autotune` use CUDA graphs."""
    cache: AbsolutePath | None = None
    """Where compiled code is kept for all runs. By default in Evenstep's cache."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.refuse_unless(self.scope != "none", "compile.scope=blocks", "backend", "mode", "cache")
        self.refuse_unless(self.backend == "inductor", "compile.backend=inductor", "mode", "cache")
        return self
