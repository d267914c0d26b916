"""Settings that are valid, but will not do what they seem to ask for."""

from collections.abc import Iterator

from evenstep.config.layout import Layout
from evenstep.config.optimizers import CustomOptimizer
from evenstep.config.plan import Plan
from evenstep.config.schedulers import Phases, Step
from evenstep.config.settings import Settings
from evenstep.config.wording import counted


def cautions(settings: Settings, plan: Plan) -> Iterator[str]:
    if plan.steps:
        yield from _outlasting(settings, plan, plan.steps)
    if not plan.data.has_val and (settings.eval.every or settings.eval.at_start):
        yield "The data has no val split, so eval.every and eval.at_start have nothing to evaluate."
    if isinstance(settings.optimizer, CustomOptimizer) and _splits_optimizer(plan.layout):
        yield (
            f"On this layout each device's {settings.optimizer.target} sees only some of the "
            "parameters, each of them whole. If its update of one depends on the others, the "
            "result changes; `evenstep check` shows whether it does."
        )


def _outlasting(settings: Settings, plan: Plan, steps: int) -> Iterator[str]:
    scheduler, run = settings.scheduler, f"the run's {counted(steps, 'step')}"
    if plan.warmup_steps >= steps:
        yield f"scheduler.warmup={scheduler.warmup} outlasts {run}, so the peak is never reached."
    if isinstance(scheduler, Step) and plan.schedule_steps[-1] >= steps:
        yield f"The rate's drop at step {plan.schedule_steps[-1]:,} comes after {run}."
    if isinstance(scheduler, Phases) and plan.warmup_steps + sum(plan.schedule_steps) > steps:
        yield f"scheduler.phases outlast {run}, and are cut short."
    if plan.eval_after >= steps:
        yield f"eval.after={settings.eval.after} outlasts {run}, so only its end is validated."
    if (profile := settings.inspect.profile) and profile[0] > steps:
        yield f"inspect.profile starts after {run}, so nothing is profiled."
    if settings.validation_steers and (plan.eval_every.steps or 0) >= steps:
        yield f"eval.every={settings.eval.every} outlasts {run}, so no validation can steer it."


def _splits_optimizer(layout: Layout) -> bool:
    return layout.ranks > 1 and (layout.parallel.name != "ddp" or layout.parallel.needs_plan)
