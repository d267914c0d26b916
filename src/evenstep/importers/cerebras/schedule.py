"""`optimizer.learning_rate`: a number, or phases that each run on a clock of their own."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from evenstep.importers.draft import Draft, rounded
from evenstep.importers.source import Source

_RATE = "optimizer.learning_rate"
_RAMPS = {"linear": "linear", "cosinedecay": "cosine", "polynomial": "polynomial"}
_INVERSE_ROOT = "inversesquarerootdecay"


@dataclass(frozen=True)
class _Phase:
    kind: str
    start: float
    end: float
    steps: int | None
    options: Source

    @property
    def shape(self) -> str | None:
        """As `scheduler=phases` calls it, if it can follow this one."""
        is_straight = self.kind == "polynomial" and self.options.number("power", 1.0) == 1
        if is_straight or self.kind in ("linear", "constant"):
            return "linear"
        return "cosine" if self.kind == "cosinedecay" else None


def convert(source: Source, draft: Draft) -> None:
    draft["scheduler"], draft["scheduler.warmup"] = "constant", 0
    name = source.first(_RATE, "optimizer.lr")
    if source.below(f"{_RATE}."):
        listed = [{key[len(_RATE) + 1 :]: source.raw(key) for key in source.below(f"{_RATE}.")}]
    elif not isinstance(listed := source.raw(name), list):
        if name in source:
            draft["optimizer.lr"] = source.number(name, None)
        else:
            draft.require("optimizer.lr", "The file gives no rate.")
        return
    phases = [_phase(source.part(_RATE, options)) for options in _unnested(listed, draft)]
    if not phases:
        source.refuse(name, "list at least one phase")
    phases = list(_reached(phases, draft["train.duration"]))
    draft["optimizer.lr"] = max(max(phase.start, phase.end) for phase in phases)
    is_chained = any(p.options.text("main_scheduler", "").lower()[:5] == "chain" for p in phases)
    # Without a peak, the rates are under keys that no rule knows.
    if is_chained or not draft["optimizer.lr"] or not _follow(phases, draft):
        kinds = ", ".join(phase.kind for phase in phases)
        draft.require("scheduler", f"No built-in schedule follows the file's phases: {kinds}.")
        draft.lose(_RATE, "The schedule is not carried over, but for its peak and any warm-up.")
        if not draft["optimizer.lr"]:
            draft.require("optimizer.lr", "The phases do not state their peak.")


def _unnested(listed: list[Any], draft: Draft) -> Iterator[Any]:
    """The later layout has `{LinearLR: {...}}`, and wraps several in a SequentialLR."""
    for item in listed:
        match list(item.items()) if isinstance(item, dict) else None:
            case [(str(name), dict())] if name.endswith("WD"):
                draft.differ(f"The weight decay is constant, and does not follow {name}.")
            case [("ScalePerParamLR", {"scheduler": dict(inner)})]:
                yield from _unnested([inner], draft)
            case [(str(name), {"schedulers": list(inner)})] if name.lower().startswith(
                "sequential"
            ):
                yield from _unnested(inner, draft)
            case [(str(name), dict(options))]:
                yield options | {"scheduler": name}
            case _:
                yield item


def _phase(options: Source) -> _Phase:
    kind = options.text("scheduler", "constant").lower().removesuffix("lr")
    steps = options.positive(options.first("total_iters", "steps", "decay_steps"))
    start = options.number(options.first("initial_learning_rate", "learning_rate"), 0.0)
    if kind == _INVERSE_ROOT:
        start = options.number("initial_learning_rate", 1.0) * options.number("scale", 1.0)
        start /= math.sqrt(options.positive("warmup_steps") or 1)
    if kind in _RAMPS and not steps:
        options.refuse(_RATE, f"its {kind} phase needs total_iters")
    end = options.number("end_learning_rate", start) if kind in _RAMPS else start
    return _Phase(kind, start, end, steps, options)


def _reached(phases: list[_Phase], duration: object) -> Iterator[_Phase]:
    elapsed = 0
    for phase in phases:
        yield phase
        elapsed += phase.steps or 0
        if not phase.steps or (isinstance(duration, int) and elapsed >= duration):
            return


def _follow(phases: list[_Phase], draft: Draft) -> bool:
    """Whether the draft's schedule now follows them."""
    peak, first, warmup = draft["optimizer.lr"], phases[0], 0
    if first.shape == "linear" and first.start < first.end == peak:
        warmup = draft["scheduler.warmup"] = first.steps or 0
        draft["scheduler.start_lr"], phases = first.start, phases[1:]
    while phases and phases[-1].kind == "constant":  # The last rate holds anyway.
        if phases[-1].start != (phases[-2].end if len(phases) > 1 else peak):
            break
        phases = phases[:-1]
    if len(phases) == 1 and phases[0].start == peak:
        return _single(phases[0], warmup, draft)
    if not all(phase.shape for phase in phases):
        return False
    if phases:
        draft["scheduler"] = "phases"
        draft["scheduler.phases"] = [
            {"duration": p.steps or 1, "start_lr": p.start, "end_lr": p.end, "shape": p.shape}
            for p in phases
        ]
    return True


def _single(phase: _Phase, warmup: int, draft: Draft) -> bool:
    options = phase.options
    if phase.kind in _RAMPS:
        draft["scheduler"], draft["scheduler.end_lr"] = _RAMPS[phase.kind], phase.end
        draft["scheduler.horizon"] = warmup + (phase.steps or 0)
        if phase.kind == "polynomial":
            draft["scheduler.power"] = options.number("power", 1.0)
    elif phase.kind == _INVERSE_ROOT:
        plateau = options.positive("warmup_steps") or 1
        draft["scheduler"], draft["scheduler.timescale"] = "inverse_sqrt", plateau
        draft["scheduler.hold"] = plateau
    elif phase.kind == "multistep":
        draft["scheduler"], draft["scheduler.gamma"] = "step", options.number("gamma", 0.1)
        draft["scheduler.milestones"] = [warmup + int(n) for n in options.numbers("milestones")]
    elif phase.kind == "step" and not warmup:
        draft["scheduler"], draft["scheduler.gamma"] = "step", options.number("gamma", 0.1)
        draft["scheduler.every"] = options.count("step_size", 1)
    elif phase.kind == "exponential" and not warmup and phase.steps:
        every = phase.steps if options.flag("staircase") else 1
        gamma = abs(options.number("decay_rate", 1.0)) ** (every / phase.steps)
        draft["scheduler"], draft["scheduler.gamma"] = "step", rounded(gamma)
        draft["scheduler.every"] = every
    else:
        return False
    return True
