"""The `scheduler` group."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from evenstep.config.fields import (
    AddedLater,
    BadSettingError,
    BuiltIn,
    Count,
    Length,
    LengthOrZero,
    NonNegative,
    Positive,
    PositiveInt,
    Rate,
    Section,
    Several,
    written,
)

Shape = Literal["linear", "cosine", "sqrt"]


class Scheduler(BuiltIn):
    warmup: LengthOrZero = written(0)
    """How long the rate rises in a line from `start_lr` to `optimizer.lr`."""
    start_lr: Rate = written(0.0)
    """The first update's rate: a number, or a share of `optimizer.lr` such as `10%`."""

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        if self.start_lr.amount and not self.warmup.amount:
            reason = "it is where the warm-up starts, and there is none. Set scheduler.warmup"
            raise BadSettingError("start_lr", self.start_lr.stored(), reason)
        return self


class Constant(Scheduler):
    pass


class Decaying(Scheduler):
    end_lr: Rate = written(0.0)
    """The lowest rate: a number, or a share of `optimizer.lr`."""


class Finite(Decaying):
    horizon: Annotated[Length | None, AddedLater(None)] = None
    """Where the schedule ends and its last rate holds. By default at the end of the run."""


class Linear(Finite):
    pass


class Cosine(Finite):
    periods: Annotated[Positive, AddedLater(0.5)] = 0.5
    """How much of the wave is taken. Half of one goes from the peak to `end_lr`."""


class CosineWithRestarts(Finite):
    cycles: PositiveInt = 2
    """How many equally long descents follow the warm-up."""


class Polynomial(Finite):
    power: Positive = 2.0


class InverseSqrt(Decaying):
    timescale: Length | None = None
    """The rate halves after three times this. By default the warm-up, or else 10,000 steps."""
    hold: Annotated[Length | None, AddedLater(None)] = None
    """How long the peak lasts before the rate falls."""


class WarmupStableDecay(Finite):
    decay: Length = written("20%")
    """The length of the decay at the end."""
    shape: Shape = "cosine"


class Step(Decaying):
    milestones: Several[Length] = ()
    """Where the rate drops, counted from the start of the run."""
    every: Length | None = None
    """Drop at this interval instead. With neither, the rate drops at 50% and 75%."""
    gamma: Annotated[Positive, Field(le=1)] = 0.1
    """The factor of each drop."""

    @model_validator(mode="after")
    def _check_one_rule(self) -> Self:
        if self.milestones and self.every:
            reason = "scheduler.milestones is set too. Keep one of the two"
            raise BadSettingError("every", str(self.every), reason)
        return self


class Plateau(Decaying):
    factor: Annotated[Positive, Field(lt=1)] = 0.1
    patience: Count = 10
    """The rate drops after more than this many evaluations without a better `eval.metric`."""
    threshold: NonNegative = 1e-4
    """The relative change that counts as better."""
    cooldown: Count = 0
    """Evaluations to wait after a drop."""


class Phase(Section):
    duration: Length | None = None
    """The last phase may leave it out, and then takes the rest of the run."""
    start_lr: Rate | None = None
    """By default where the previous phase ended, or `optimizer.lr` for the first."""
    end_lr: Rate | None = None
    """By default the rate stays as it started."""
    shape: Shape = "linear"


class Phases(Scheduler):
    phases: Several[Phase] = ()
    """They follow the warm-up in turn. After the last, its end rate holds."""

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if not self.phases:
            raise BadSettingError("phases", [], "list some, such as [{duration: 50%}, {end_lr: 0}]")
        for index, phase in enumerate(self.phases[:-1]):
            if phase.duration is None:
                reason = "only the last phase may go without a length"
                raise BadSettingError(f"phases.{index}.duration", None, reason)
        return self


SCHEDULERS: dict[str, type[Scheduler]] = {
    "constant": Constant,
    "linear": Linear,
    "cosine": Cosine,
    "cosine_with_restarts": CosineWithRestarts,
    "polynomial": Polynomial,
    "inverse_sqrt": InverseSqrt,
    "wsd": WarmupStableDecay,
    "step": Step,
    "plateau": Plateau,
    "phases": Phases,
}
