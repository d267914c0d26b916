"""The `scheduler` group: each schedule's settings, and its learning rate as a function of the step.

To add one, register a subclass of `Finite` (for a descent over the run) or of `Scheduler` (for
anything else), and write `conf/scheduler/<name>.yaml`.
"""

import bisect
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from evenstep.config.fields import (
    BadSettingError,
    BuiltIn,
    Count,
    Duration,
    Length,
    LengthOrZero,
    NonNegative,
    Positive,
    PositiveInt,
    Rate,
    Registry,
    Section,
    Several,
    Target,
    written,
)
from evenstep.config.wording import counted
from evenstep.errors import UsageError

if TYPE_CHECKING:
    from evenstep.config.plan import Epoch, Plan

SCHEDULERS = Registry["Scheduler"]()

Shape = Literal["linear", "cosine", "sqrt"]

_REMAINING: dict[Shape, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "sqrt": lambda done: 1 - math.sqrt(done),
}
"""How much of a descent's height is left when a share of its length is done."""


@dataclass(frozen=True)
class Timeline:
    """Converts a schedule's durations to steps, while the plan is being made."""

    epoch: "Epoch"
    run_steps: int | None
    """None for a run of whole epochs over a stream of unknown length."""
    warmup_steps: int
    horizon: int | None

    def steps(self, key: str, duration: Duration) -> int:
        """Returns how many steps the setting `scheduler.<key>` lasts."""
        return self.epoch.count_steps(f"scheduler.{key}", duration, self.run_steps)

    def steps_from(self, start: int, key: str, duration: Duration) -> int:
        """Returns the same from step `start` on, where `init.path` may have had other batches."""
        return self.epoch.step_after(f"scheduler.{key}", duration, self.run_steps, start) - start


class Scheduler(BuiltIn):
    """A learning-rate schedule: a linear warm-up, and then a subclass's `rate`."""

    warmup: LengthOrZero = written(0)
    """How long the rate rises in a line from `start_lr` to `optimizer.lr`."""
    start_lr: Rate = written(0.0)
    """The first update's rate: a number, or a share of `optimizer.lr` such as `10%`."""

    @abstractmethod
    def rate(self, step: int, peak: float, plan: "Plan", plateau_drops: int) -> float:
        """Returns the learning rate of update `step`, counted from 0, once the warm-up is over.

        The logs count the updates that are done, and so show this rate at `step + 1`.
        """

    @abstractmethod
    def lengths(self, timeline: Timeline) -> tuple[int, ...]:
        """Returns its own durations in steps, which `rate` finds in `plan.schedule_steps`."""

    @abstractmethod
    def needs_run_length(self) -> bool:
        """Returns whether it must know the run's steps, which an uncounted stream may hide."""

    def describe(self, peak: float, plan: "Plan") -> str:
        """Returns its words in the banner and in `evenstep plan`."""
        return self.name

    def cautions(self, plan: "Plan", run_steps: int) -> Iterator[str]:
        """Yields a warning for each part of it that the run is too short to reach."""
        yield from ()

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        if self.start_lr.amount and not self.warmup.amount:
            reason = "it is where the warm-up starts, and there is none. Set scheduler.warmup"
            raise BadSettingError("start_lr", self.start_lr.stored(), reason)
        return self


class Decaying(Scheduler):
    """A schedule that falls from the peak towards `end_lr`."""

    end_lr: Rate = written(0.0)
    """The lowest rate: a number, or a share of `optimizer.lr`. A descent reaches it one step after
    its last update."""

    def describe(self, peak: float, plan: "Plan") -> str:
        return f"{self.name} to {self.end_lr.given(peak):g}"


class Finite(Decaying):
    """A descent from the end of the warm-up to a horizon. A subclass gives only its shape."""

    horizon: Length | None = None
    """Where the schedule ends and its last rate holds. By default at the end of the run."""

    @abstractmethod
    def remaining(self, elapsed: int, length: int, plan: "Plan") -> float:
        """Returns the height of the rate: 1 at the peak, and 0 at `end_lr`.

        `elapsed` counts the steps since the warm-up, and is less than the descent's `length`.
        """

    def remaining_at_end(self) -> float:
        """Returns the share that holds from the horizon on."""
        return 0.0

    def rate(self, step: int, peak: float, plan: "Plan", plateau_drops: int) -> float:
        assert plan.horizon  # The plan refuses these schedules otherwise.
        elapsed, length = step - plan.warmup_steps, plan.horizon - plan.warmup_steps
        end = self.end_lr.given(peak)
        if elapsed >= length:
            return end + (peak - end) * self.remaining_at_end()
        return end + (peak - end) * self.remaining(elapsed, length, plan)

    def lengths(self, timeline: Timeline) -> tuple[int, ...]:
        return ()

    def needs_run_length(self) -> bool:
        return self.horizon is None


@SCHEDULERS.register("constant")
class Constant(Scheduler):
    """The peak rate throughout."""

    def rate(self, step: int, peak: float, plan: "Plan", plateau_drops: int) -> float:
        return peak

    def lengths(self, timeline: Timeline) -> tuple[int, ...]:
        return ()

    def needs_run_length(self) -> bool:
        return False


@SCHEDULERS.register("linear")
class Linear(Finite):
    """A straight line from the peak to `end_lr`."""

    def remaining(self, elapsed: int, length: int, plan: "Plan") -> float:
        return 1 - elapsed / length


@SCHEDULERS.register("cosine")
class Cosine(Finite):
    """A cosine wave that starts at the peak."""

    periods: Positive = 0.5
    """How much of the wave is taken. Half of one goes from the peak to `end_lr`."""

    def remaining(self, elapsed: int, length: int, plan: "Plan") -> float:
        return _REMAINING["cosine"](2 * self.periods * (elapsed / length))

    def remaining_at_end(self) -> float:
        return _REMAINING["cosine"](2 * self.periods)


@SCHEDULERS.register("cosine_with_restarts")
class CosineWithRestarts(Finite):
    """Several cosine descents, each from the peak."""

    cycles: PositiveInt = 2
    """How many equally long descents follow the warm-up."""

    def remaining(self, elapsed: int, length: int, plan: "Plan") -> float:
        return _REMAINING["cosine"](elapsed * self.cycles % length / length)


@SCHEDULERS.register("polynomial")
class Polynomial(Finite):
    """The share of the descent that is left, raised to a power."""

    power: Positive = 2.0
    """The exponent."""

    def remaining(self, elapsed: int, length: int, plan: "Plan") -> float:
        return math.pow(1 - elapsed / length, self.power)


@SCHEDULERS.register("inverse_sqrt")
class InverseSqrt(Decaying):
    """The inverse square root of the step."""

    timescale: Length | None = None
    """The rate halves after three times this. By default the warm-up, or else 10,000 steps."""
    hold: Length | None = None
    """How long the peak lasts before the rate falls."""

    def rate(self, step: int, peak: float, plan: "Plan", plateau_drops: int) -> float:
        timescale, hold = plan.schedule_steps
        falling = max(0, step - plan.warmup_steps - hold)
        return max(self.end_lr.given(peak), peak * math.sqrt(timescale / (falling + timescale)))

    def lengths(self, timeline: Timeline) -> tuple[int, ...]:
        warmup = timeline.warmup_steps
        hold = timeline.steps_from(warmup, "hold", self.hold) if self.hold else 0
        if self.timescale:
            return timeline.steps("timescale", self.timescale), hold
        return warmup or 10_000, hold

    def needs_run_length(self) -> bool:
        return False


@SCHEDULERS.register("wsd")
class WarmupStableDecay(Finite):
    """The peak rate, until a decay at the end."""

    decay: Length = written("20%")
    """The length of the decay at the end."""
    shape: Shape = "cosine"
    """The curve that the rate follows."""

    def remaining(self, elapsed: int, length: int, plan: "Plan") -> float:
        (decay,) = plan.schedule_steps
        return _REMAINING[self.shape](max(0, elapsed - (length - decay)) / decay)

    def lengths(self, timeline: Timeline) -> tuple[int, ...]:
        warmup, decay = timeline.warmup_steps, timeline.steps("decay", self.decay)
        if (horizon := timeline.horizon) and warmup + decay > horizon:
            whole = "scheduler.horizon" if self.horizon else "the run"
            raise UsageError(
                f"scheduler.warmup={self.warmup} and scheduler.decay={self.decay} "
                f"take {warmup:,} + {decay:,} steps, and {whole} has {horizon:,}. Shorten one."
            )
        return (decay,)

    def describe(self, peak: float, plan: "Plan") -> str:
        return f"{super().describe(peak, plan)} over the last {_listed(plan)} steps"


@SCHEDULERS.register("step")
class Step(Decaying):
    """Drops by a factor at milestones, or at an interval."""

    milestones: Several[Length] = ()
    """Where the rate drops, counted from the start of the run."""
    every: Length | None = None
    """Drop at this interval instead. With neither, the rate drops at 50% and 75%."""
    gamma: Annotated[Positive, Field(le=1)] = 0.1
    """The factor of each drop."""

    def rate(self, step: int, peak: float, plan: "Plan", plateau_drops: int) -> float:
        if self.every:
            drops = plan.drop_every.count_in(step, seconds=0, epoch=0)
        else:
            drops = bisect.bisect_right(plan.schedule_steps, step)
        return max(self.end_lr.given(peak), peak * self.gamma**drops)

    def lengths(self, timeline: Timeline) -> tuple[int, ...]:
        if self.every:
            return (timeline.steps("every", self.every),)
        milestones = self.milestones or map(Duration.parse, ("50%", "75%"))
        return tuple(sorted(timeline.steps_from(0, "milestones", each) for each in milestones))

    def needs_run_length(self) -> bool:
        return not (self.milestones or self.every)

    def describe(self, peak: float, plan: "Plan") -> str:
        when = f"every {_listed(plan)} steps" if self.every else f"at step {_listed(plan)}"
        return f"{self.name}, × {self.gamma:g} {when}"

    def cautions(self, plan: "Plan", run_steps: int) -> Iterator[str]:
        if (last := plan.schedule_steps[-1]) >= run_steps:
            run = f"the run's {counted(run_steps, 'step')}"
            yield f"The rate's drop at step {last:,} comes after {run}."

    @model_validator(mode="after")
    def _check_one_rule(self) -> Self:
        if self.milestones and self.every:
            reason = "scheduler.milestones is set too. Keep one of the two"
            raise BadSettingError("every", str(self.every), reason)
        return self


@SCHEDULERS.register("plateau")
class Plateau(Decaying):
    """Drops by a factor whenever `eval.metric` stops improving, as `PlateauState` counts."""

    factor: Annotated[Positive, Field(lt=1)] = 0.1
    """The factor of each drop."""
    patience: Count = 10
    """The rate drops after more than this many evaluations without a better `eval.metric`."""
    threshold: NonNegative = 1e-4
    """The relative change that counts as better."""
    cooldown: Count = 0
    """Evaluations to wait after a drop."""

    def rate(self, step: int, peak: float, plan: "Plan", plateau_drops: int) -> float:
        return max(self.end_lr.given(peak), peak * self.factor**plateau_drops)

    def lengths(self, timeline: Timeline) -> tuple[int, ...]:
        return ()

    def needs_run_length(self) -> bool:
        return False


class Phase(Section):
    """An entry of `scheduler.phases`."""

    duration: Length | None = None
    """The last phase may leave it out, and then takes the rest of the run."""
    start_lr: Rate | None = None
    """By default where the previous phase ended, or `optimizer.lr` for the first."""
    end_lr: Rate | None = None
    """By default the rate stays as it started."""
    shape: Shape = "linear"
    """The curve that the rate follows."""


@SCHEDULERS.register("phases")
class Phases(Scheduler):
    """A list of phases, each with its own length, rates and shape."""

    phases: Several[Phase] = ()
    """They follow the warm-up in turn. After the last, its end rate holds."""

    def rate(self, step: int, peak: float, plan: "Plan", plateau_drops: int) -> float:
        elapsed, end = step - plan.warmup_steps, peak
        for phase, length in zip(self.phases, plan.schedule_steps, strict=True):
            start = phase.start_lr.given(peak) if phase.start_lr else end
            end = phase.end_lr.given(peak) if phase.end_lr else start
            if elapsed < length:
                return end + (start - end) * _REMAINING[phase.shape](elapsed / length)
            elapsed -= length
        return end

    def lengths(self, timeline: Timeline) -> tuple[int, ...]:
        warmup, lengths = timeline.warmup_steps, list[int]()
        for duration in filter(None, (phase.duration for phase in self.phases)):
            lengths.append(timeline.steps_from(warmup + sum(lengths), "phases", duration))
        if timeline.run_steps and len(lengths) < len(self.phases):
            lengths.append(max(1, timeline.run_steps - warmup - sum(lengths)))
        return tuple(lengths)

    def needs_run_length(self) -> bool:
        return self.phases[-1].duration is None

    def describe(self, peak: float, plan: "Plan") -> str:
        return f"{self.name} of {_listed(plan)} steps"

    def cautions(self, plan: "Plan", run_steps: int) -> Iterator[str]:
        if plan.warmup_steps + sum(plan.schedule_steps) > run_steps:
            run = f"the run's {counted(run_steps, 'step')}"
            yield f"scheduler.phases outlast {run}, and are cut short."

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if not self.phases:
            raise BadSettingError("phases", [], "list some, such as [{duration: 50%}, {end_lr: 0}]")
        for index, phase in enumerate(self.phases[:-1]):
            if phase.duration is None:
                reason = "only the last phase may go without a length"
                raise BadSettingError(f"phases.{index}.duration", None, reason)
        return self


@SCHEDULERS.register("custom")
class CustomScheduler(Constant, Target):
    """A user's own function `f(step, steps)`, by whose value `Schedule` multiplies the peak."""

    name: Literal["custom"] = "custom"
    # The plan looks for these on any schedule, and must not find the function's arguments.
    horizon: ClassVar[None] = None
    every: ClassVar[None] = None

    def describe(self, peak: float, plan: "Plan") -> str:
        return self.target

    @model_validator(mode="before")
    @classmethod
    def _drop_default_choice(cls, node: Any) -> Any:
        is_left_over = isinstance(node, dict) and node.get("name") in list(SCHEDULERS)
        return node | {"name": "custom"} if is_left_over else node


def _listed(plan: "Plan") -> str:
    return ", ".join(f"{steps:,}" for steps in plan.schedule_steps)
