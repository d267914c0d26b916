"""The sections about what a run shows: log, inspect and wandb."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from evenstep.config.fields import (
    AbsolutePath,
    BadSettingError,
    Count,
    Length,
    LengthOrTime,
    OrOff,
    Positive,
    PositiveInt,
    Section,
    Several,
    written,
)

Level = Literal["debug", "info", "warning", "error"]
Summary = Literal["inputs", "activations", "gradients", "weights"]


class Log(Section):
    every: OrOff[LengthOrTime] = written(10)
    """How often a training row is recorded. The last step always is."""
    window: PositiveInt = 1
    """The console shows the mean loss of this many steps. The record has each step's own."""
    level: Level = "info"
    """What the console shows: `debug`, `info`, `warning` or `error`. log.txt has `info` too."""
    rank_level: Level = "error"
    """The same for the ranks other than the first."""
    tensorboard: bool | AbsolutePath = False
    """Mirror the record for TensorBoard: `true` for the run's `tensorboard/`, or a folder."""
    accept_gaps: bool = False
    """Go on with a run whose metrics.jsonl is damaged or missing, with the rows that are left."""


class Inspect(Section):
    profile: tuple[Count, PositiveInt] | None = None
    """The first and the last step to profile, such as `[10,12]`. Step 0 is the set-up."""
    profile_memory: bool = True
    """Record allocations too."""
    summaries: Several[Summary] = ()
    """Record the statistics of any of `inputs`, `activations`, `gradients` and `weights`."""
    every: Length = written(100)
    """How often summaries are taken, besides the first step."""
    sharding: bool = False
    """Write out which piece of each weight each rank holds."""
    graphs: bool = False
    """Write out the graphs that are compiled."""
    dry_run: bool = False
    """Build, compile and take one step that is not kept, and then pause."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.refuse_unless(self.profile, "inspect.profile", "profile_memory")
        self.refuse_unless(self.summaries, "inspect.summaries", "every")
        if self.profile and self.profile[0] > self.profile[1]:
            raise BadSettingError("profile", list(self.profile), "put the first step first")
        return self


# W&B's client refuses these even offline, which would leave the whole run without a mirror.
def _check_project(project: str) -> str:
    if len(project) > 128 or set(project) & set("/\\#?%:"):
        raise ValueError("W&B takes up to 128 characters, and none of / \\ # ? % and :")
    return project


def _check_tag(tag: str) -> str:
    if not 1 <= len(tag) <= 64:
        raise ValueError("a W&B tag has 1 to 64 characters")
    return tag


class Wandb(Section):
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """Set by the group. `auto` is online when logged in and otherwise offline."""
    project: Annotated[str, AfterValidator(_check_project)] | None = None
    """By default `WANDB_PROJECT`, or else `evenstep`."""
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    """The name that W&B shows. By default the experiment's name and the run id."""
    tags: Several[Annotated[str, AfterValidator(_check_tag)]] = ()
    timeout: Annotated[Positive, Field(le=86400)] = 30.0
    """The most seconds that a run waits for W&B at its end."""
