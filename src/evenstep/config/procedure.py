"""The sections that say how a run proceeds: train, eval, checkpoint, init, log and wandb."""

import math
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, ValidatorFunctionWrapHandler, field_validator, model_validator

from evenstep.config.duration import Duration, Unit
from evenstep.config.fields import (
    AbsolutePath,
    AddedLater,
    BadSettingError,
    Float,
    Length,
    LengthOrTime,
    NonNegative,
    OrOff,
    Positive,
    PositiveInt,
    Section,
    Seed,
    Several,
    Unhashed,
    written,
)
from evenstep.errors import UsageError, choices

Part = Literal["model", "optimizer", "progress"]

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
    data_seed: Seed | None = None
    """Seeds the order and the augmentation. By default `seed`."""
    remainder: Literal["keep", "drop", "error"] = "keep"
    """What becomes of an epoch's short last batch."""
    clip_norm: OrOff[Positive] = None
    """The largest gradient norm; `null` turns clipping off."""
    clip_norm_type: Literal["inf"] | Annotated[Float, Field(ge=1)] = 2.0
    """The order of that norm and of the logged one: a number from 1 up, or `inf`."""

    @field_validator("duration")
    @classmethod
    def _check_duration(cls, duration: Duration) -> Duration:
        if duration.unit is Unit.PERCENT:
            raise ValueError("the run cannot be a share of itself. Write 500 (steps) or 3epochs")
        return duration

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
    at_start: Annotated[bool, Unhashed] = False
    """Also validate before the first step. This baseline is recorded, but is never the best."""
    max_samples: Annotated[PositiveInt | None, AddedLater(None)] = None
    """Evaluate only the first so many samples of val, and of test."""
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


class Checkpoint(Section):
    every: OrOff[LengthOrTime] = written("10min")
    """How often to save. A run also saves at a new best, at a pause and at its end."""
    keep: PositiveInt | None = 2
    """How many of the newest to keep, besides the best; `null` keeps all."""
    background: bool = False
    """Write a copy of the state while training goes on. The copy takes host memory."""


class Init(Section):
    path: Annotated[AbsolutePath | None, Unhashed] = None
    """A run folder, a checkpoint or a weights file to start a new run from."""
    load: Several[Part] = ("model",)
    """Any of `model`, `optimizer` and `progress` (step and data position), or `all`."""

    @field_validator("load", mode="wrap")
    @classmethod
    def _read_parts(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            parts = get_args(Part) if value in ("all", ["all"]) else validate(value)
        except ValueError:
            parts = ()
        if not parts:
            raise ValueError("write all, or some of [model,optimizer,progress]")
        return tuple(part for part in get_args(Part) if part in parts)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.path is None and self.load != ("model",):
            raise BadSettingError("load", list(self.load), "say from where with init.path")
        return self


class Log(Section):
    every: OrOff[LengthOrTime] = written(10)
    """How often a training row is recorded. The last step always is."""


class Wandb(Section):
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """Set by the group. `auto` is online when logged in and otherwise offline."""
    project: str | None = None
    """By default `WANDB_PROJECT`, or else `evenstep`."""
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    """The name that W&B shows. By default the experiment's name and the run id."""
    tags: Several[str] = ()
    timeout: Positive = 30.0
    """The most seconds that a run waits for W&B at its end."""
