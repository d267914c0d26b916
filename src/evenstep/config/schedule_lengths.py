"""The lengths in a schedule's settings, as steps."""

from evenstep.config.duration import Duration
from evenstep.config.epoch import Epoch
from evenstep.config.schedulers import (
    Constant,
    Finite,
    InverseSqrt,
    Phases,
    Plateau,
    Scheduler,
    Step,
    WarmupStableDecay,
)
from evenstep.errors import UsageError


def needs_run_length(scheduler: Scheduler) -> bool:
    match scheduler:
        case Finite():
            return scheduler.horizon is None
        case Step():
            return not (scheduler.milestones or scheduler.every)
        case Phases():
            return scheduler.phases[-1].duration is None
    return not isinstance(scheduler, Constant | InverseSqrt | Plateau)


def schedule_steps(
    scheduler: Scheduler, epoch: Epoch, steps: int | None, warmup: int, horizon: int | None
) -> tuple[int, ...]:
    def count(key: str, duration: Duration) -> int:
        return epoch.count_steps(f"scheduler.{key}", duration, steps)

    def count_from(step: int, key: str, duration: Duration) -> int:
        return epoch.step_after(f"scheduler.{key}", duration, steps, since=step) - step

    match scheduler:
        case InverseSqrt(timescale=timescale):
            hold = count_from(warmup, "hold", scheduler.hold) if scheduler.hold else 0
            return count("timescale", timescale) if timescale else warmup or 10_000, hold
        case WarmupStableDecay():
            decay = count("decay", scheduler.decay)
            if horizon and warmup + decay > horizon:
                whole = "scheduler.horizon" if scheduler.horizon else "the run"
                raise UsageError(
                    f"scheduler.warmup={scheduler.warmup} and scheduler.decay={scheduler.decay} "
                    f"take {warmup:,} + {decay:,} steps, and {whole} has {horizon:,}. Shorten one."
                )
            return (decay,)
        case Step(every=Duration() as every):
            return (count("every", every),)
        case Step():
            milestones = scheduler.milestones or map(Duration.parse, ("50%", "75%"))
            return tuple(sorted(count_from(0, "milestones", each) for each in milestones))
        case Phases():
            lengths: list[int] = []
            for duration in filter(None, (phase.duration for phase in scheduler.phases)):
                lengths.append(count_from(warmup + sum(lengths), "phases", duration))
            if steps and len(lengths) < len(scheduler.phases):
                lengths.append(max(1, steps - warmup - sum(lengths)))
            return tuple(lengths)
    return ()
