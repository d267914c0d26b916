"""The warm-up and the schedule."""

import math
from fractions import Fraction

from evenstep.errors import listing
from evenstep.importers.draft import Draft, percent, rounded
from evenstep.importers.source import Source

_KINDS = {
    **{name: name for name in ("constant", "linear", "cosine", "polynomial", "inverse_sqrt")},
    "constant_with_warmup": "constant",
    "cosine_with_restarts": "cosine_with_restarts",
    "cosine_with_min_lr": "cosine",
    "cosine_warmup_with_min_lr": "cosine",
    "warmup_stable_decay": "wsd",
    "reduce_lr_on_plateau": "plateau",
    "greedy": "plateau",
}
_SHAPES = {"linear": "linear", "cosine": "cosine", "1-sqrt": "sqrt"}
_WITHOUT_WARMUP = ("constant", "reduce_lr_on_plateau", "greedy")


def share_of_run(share: float, draft: Draft) -> int | str:
    """The Trainer rounds up a product of floats, so for it 7% of 100 steps is 8."""
    if not isinstance(steps := draft["train.duration"], int):
        return percent(share)
    return math.ceil(steps * share) if _rounds_further(share, steps) else percent(share)


def _rounds_further(share: float, steps: int) -> bool:
    return math.ceil(steps * share) != math.ceil(steps * Fraction(repr(share)))


def convert(source: Source, draft: Draft) -> None:
    name = source.choice("lr_scheduler_type", _KINDS, "linear")
    options = source.options("lr_scheduler_kwargs")
    draft["scheduler"] = _KINDS[name]
    if name in _WITHOUT_WARMUP:
        draft["scheduler.warmup"] = 0
        why = f"It has no effect, as in the Trainer: the schedule {name} ignores the warm-up."
        draft.remark(why, "warmup_steps", "warmup_ratio")
    else:
        draft["scheduler.warmup"] = _warmup(source, draft)
    match _KINDS[name]:
        case "linear":
            draft["scheduler.end_lr"] = 0.0
        case "cosine":
            _cosine(name, options, draft)
        case "cosine_with_restarts":
            draft["scheduler.cycles"] = options.count("num_cycles", 1)
        case "polynomial":
            draft["scheduler.power"] = options.number("power", 1.0)
            draft["scheduler.end_lr"] = options.number("lr_end", 1e-7)
        case "inverse_sqrt":
            draft["scheduler.timescale"] = options.count("timescale", None)
        case "wsd":
            _stable_then_decay(options, draft)
        case "plateau":
            _plateau(name, options, draft)
    if left := options.unused():
        draft.differ(f"Of lr_scheduler_kwargs, these are left out: {listing(left)}.")


def _warmup(source: Source, draft: Draft) -> int | str:
    steps = source.number("warmup_steps", 0.0)
    if steps:
        draft.remark("warmup_steps replaces it, as in the Trainer.", "warmup_ratio")
    if steps >= 1:
        return int(steps)
    if not (share := steps or source.number("warmup_ratio", 0.0)):
        return 0
    if not 0 < share <= 1:
        source.refuse(
            "warmup_steps" if steps else "warmup_ratio", "it cannot be a share of the run"
        )
    unit = Fraction(repr(share)).denominator
    lengths = (n for n in range(unit, 1000 * unit, unit) if _rounds_further(share, n))
    if isinstance(draft["train.duration"], str) and (length := next(lengths, None)):
        draft.differ(
            f"For some lengths of the run, such as {length:,} steps, the Trainer's floating-point "
            "rounding makes its warm-up one step longer."
        )
    return share_of_run(share, draft)


def _cosine(name: str, options: Source, draft: Draft) -> None:
    draft["scheduler.periods"] = options.number("num_cycles", 0.5)
    draft["scheduler.end_lr"] = 0.0
    if name == "cosine":
        return
    if ("min_lr" in options) == ("min_lr_rate" in options):
        options.refuse("lr_scheduler_kwargs", f"{name} needs one of min_lr and min_lr_rate")
    relative = rounded(options.number("min_lr_rate", 0.0) * draft["optimizer.lr"])
    draft["scheduler.end_lr"] = options.number("min_lr", relative)
    if name == "cosine_warmup_with_min_lr":
        if draft["scheduler.warmup"] and (start := options.number("warmup_lr_rate", None)):
            draft["scheduler.start_lr"] = percent(start)
        draft.differ(f"The Trainer's {name} is one step ahead of this schedule.")


def _stable_then_decay(options: Source, draft: Draft) -> None:
    if not (decay := options.count("num_decay_steps", None)):
        options.refuse("lr_scheduler_kwargs", "warmup_stable_decay needs num_decay_steps")
    floor = rounded(options.number("min_lr_ratio", 0.0) * draft["optimizer.lr"])
    shape = _SHAPES[options.choice("decay_type", _SHAPES, "cosine")]
    if draft["scheduler.warmup"]:
        draft["scheduler.start_lr"] = floor
    if options.choice("warmup_type", _SHAPES, "linear") != "linear":
        draft.differ("The warm-up is a straight line, whatever warmup_type says.")
    if (stable := options.integer("num_stable_steps", None)) is None:
        draft["scheduler.decay"], draft["scheduler.shape"] = decay, shape
        draft["scheduler.end_lr"] = floor
    else:
        last = {"duration": decay, "end_lr": floor, "shape": shape}
        draft["scheduler"] = "phases"
        draft["scheduler.phases"] = [{"duration": stable}, last] if stable else [last]


def _plateau(name: str, options: Source, draft: Draft) -> None:
    if name == "greedy":
        draft.lose(
            "lr_scheduler_type", "The rate drops on a plateau, but unlike greedy never rises."
        )
    for key in ("factor", "threshold"):
        draft.offer(f"scheduler.{key}", options.number(key, None))
    for key in ("patience", "cooldown"):
        draft.offer(f"scheduler.{key}", options.integer(key, None))
    draft["scheduler.end_lr"] = options.number("min_lr", 0.0)
    mode = options.choice("mode", ("min", "max"), "min")
    if draft["eval.mode"] or mode == "max":
        draft["eval.mode"] = mode
