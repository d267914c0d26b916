"""The sections about saved state: checkpoint, init and hub."""

import re
from typing import Annotated, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    Field,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from evenstep.config.fields import (
    AbsolutePath,
    AddedLater,
    BadSettingError,
    LengthOrTime,
    OneLine,
    OrOff,
    PathOrUrl,
    PositiveInt,
    Section,
    Several,
    Unhashed,
    written,
)

Part = Literal["model", "optimizer", "progress"]


def _check_prefix(prefix: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]{0,99}", prefix):
        raise ValueError("write up to 100 letters, digits, dots, dashes and underscores")
    return prefix


class Checkpoint(Section):
    every: OrOff[LengthOrTime] = written("10min")
    """How often to save. A run also saves at a new best, at a pause and at its end."""
    at_start: bool = False
    """Also save before the first step, and keep that checkpoint."""
    keep: PositiveInt | None = 2
    """How many of the newest to keep, besides the best; `null` keeps all."""
    keep_every: OrOff[LengthOrTime] = None
    """Of the older ones, keep one for each such stretch of training, such as `1h` or `10%`."""
    older: Literal["whole", "weights", "trainable"] = "whole"
    """What is kept of all but the newest and the best: `whole`, or a file of the `weights` or of
    the `trainable` ones."""
    prefix: Annotated[str, AfterValidator(_check_prefix)] | None = None
    """Names them `PREFIX-step-N`."""
    folder: AbsolutePath | None = None
    """Keep them below this folder, such as a scratch disk. The run's `checkpoints` links there."""
    background: Literal["auto"] | bool = "auto"
    """Write a copy of the state while training goes on. `auto` does once a save has taken a
    second, if the host has memory to spare for the copy."""
    copy_to: PathOrUrl | None = None
    """An fsspec URL, such as `s3://bucket/runs`, that gets a copy of the run at each save."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.keep_every and self.keep is None:
            reason = "checkpoint.keep=null keeps all anyway. Set checkpoint.keep=1"
            raise BadSettingError("keep_every", str(self.keep_every), reason)
        if self.older != "whole" and self.keep == 1 and not (self.keep_every or self.at_start):
            reason = "checkpoint.keep=1 keeps no older one. Raise it"
            raise BadSettingError("older", self.older, reason)
        return self


class Init(Section):
    path: Annotated[PathOrUrl | None, Unhashed] = None
    """A run folder, a checkpoint or a weights file to start a new run from, or its URL."""
    load: Several[Part] = ("model",)
    """Any of `model`, `optimizer` and `progress` (step and data position), or `all`."""
    strict: Annotated[bool, AddedLater(True)] = True
    """`false` takes the weights whose name and shape fit, and lists the others."""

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
        if self.path is None and not self.strict:
            raise BadSettingError("strict", False, "say what to load with init.path")
        if self.load == ("progress",) and not self.strict:
            raise BadSettingError("strict", False, "init.load takes no weights. Remove it")
        return self


class Hub(Section):
    repo: Annotated[str, Field(pattern=r"^([\w.-]+/)?[\w.-]+$")] | None = None
    """A repository on the Hugging Face Hub to push to, such as `me/model`."""
    push: Literal["end", "every_save", "checkpoint", "all_checkpoints"] = "end"
    """The model at the `end`; also its weights at `every_save`; also the newest `checkpoint`;
    or `all_checkpoints`."""
    private: bool = True
    """If the repository has to be created."""
    revision: OneLine | None = None
    """The branch. By default the main one."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.refuse_unless(self.repo, "hub.repo", "push", "private", "revision")
        return self
