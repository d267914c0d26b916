"""Which degrees of model parallelism can work, and which to suggest when they cannot."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from evenstep.config import problem
from evenstep.config.parallel import Hybrid, Parallel
from evenstep.config.settings import Settings
from evenstep.errors import UsageError

DEGREES = ("tensor", "pipeline", "context", "expert")


@dataclass(frozen=True)
class Amount:
    count: int
    name: str
    """What messages call it."""


@dataclass(frozen=True)
class Limits:
    """What the degrees have to divide. Whatever is left out is not known yet."""

    widths: tuple[Amount, ...] = ()
    heads: Amount | None = None
    blocks: Amount | None = None
    experts: Amount | None = None
    length: Amount | None = None


def limits_in(settings: Settings, length: int | None = None) -> Limits:
    """Those that the settings tell, without a model."""
    model = settings.model
    if not isinstance(model, problem.GPT):
        return Limits()

    def setting(key: str, count: int) -> Amount:
        return Amount(count, f"model.{key}={count}")

    dense_width = model.feed_forward_width if model.experts == 1 else None
    widths = {"kv_heads": model.kv_heads, "feed_forward_width": dense_width}
    return Limits(
        widths=tuple(setting(key, count) for key, count in widths.items() if count),
        heads=setting("heads", model.heads),
        blocks=setting("layers", model.layers),
        experts=setting("experts", model.experts),
        length=sequence_of(length),
    )


def sequence_of(length: int | None) -> Amount | None:
    return Amount(length, f"the sequence length of {length:,}") if length else None


def check_degrees(parallel: Parallel, ranks: int, batch: int, limits: Limits) -> None:
    if not (fault := find_fault(parallel, ranks, limits)):
        return
    used = [key for key in (*DEGREES, "shard_size") if (getattr(parallel, key, 1) or 1) > 1]
    others = sorted(
        workable(parallel, used, ranks, batch, limits),
        key=lambda other: (
            sum(getattr(other, key) == 1 for key in used),
            sum(abs(math.log(getattr(other, key) / getattr(parallel, key))) for key in used),
        ),
    )
    fixes = [" ".join(changes(parallel, other)) for other in others[:3]]
    counts = range(1, 4 * max(ranks, math.prod(getattr(parallel, key) for key in used)) + 1)
    fitting = (count for count in counts[:4096] if _works(parallel, count, batch, limits))
    if nearest := min(fitting, key=lambda count: abs(count - ranks), default=None):
        fixes.insert(0, f"hardware.devices={nearest} in all")
    raise UsageError(f"{fault}. Use {'; or '.join(fixes or ['parallel=ddp on one device'])}.")


def workable(
    parallel: Parallel, keys: list[str], ranks: int, batch: int, limits: Limits
) -> Iterator[Parallel]:
    """Every variation of `keys` that works."""
    for values in itertools.product(divisors(ranks), repeat=len(keys)):
        other = with_degrees(parallel, **dict(zip(keys, values, strict=True)))
        if _works(other, ranks, batch, limits):
            yield other


def with_degrees(parallel: Parallel, **degrees: int) -> Parallel:
    """Without the switches that the new degrees leave with no effect."""
    needs = {"sequence": "tensor", "schedule": "pipeline", "stages_per_device": "pipeline"}
    idle = {key: parallel.defaults()[key] for key, on in needs.items() if degrees.get(on) == 1}
    return parallel.model_copy(update=degrees | idle)


def changes(old: Parallel, new: Parallel) -> list[str]:
    before = dict(old)
    return [
        f"parallel{'' if key == 'name' else f'.{key}'}={str(value).lower()}"
        for key, value in new
        if value != before.get(key, value)
    ]


def find_fault(parallel: Parallel, ranks: int, limits: Limits) -> str | None:
    def product(*keys: str) -> Amount:
        factors = {key: getattr(parallel, key) for key in keys if getattr(parallel, key) > 1}
        count = math.prod(factors.values())
        text = " × ".join(f"parallel.{key}={factor}" for key, factor in factors.items())
        return Amount(count, text + f" = {count}" * (len(factors) > 1))

    devices = Amount(ranks, f"the {ranks} device{'s' * (ranks != 1)}")
    rules = [
        (product("tensor", "pipeline", "context"), devices),
        (product("tensor", "pipeline", "expert"), devices),
        (product("tensor", "context"), limits.heads),
        *((product("tensor"), width) for width in limits.widths),
        (product("context", *["tensor"] * parallel.sequence), limits.length),
        (product("expert"), limits.experts),
    ]
    if isinstance(parallel, Hybrid) and parallel.shard_size:
        rules.append((product("tensor", "pipeline", "shard_size"), devices))
    for divisor, whole in rules:
        if whole and whole.count % divisor.count:
            return f"{divisor.name} does not divide {whole.name}"
    if limits.blocks and parallel.stages > max(1, limits.blocks.count):
        stages = product("pipeline", *["stages_per_device"] * (parallel.schedule == "interleaved"))
        return f"{stages.name} needs a block for each stage, and exceeds {limits.blocks.name}"
    return None


def data_parallel(parallel: Parallel, ranks: int) -> int:
    return ranks // (parallel.tensor * parallel.pipeline * parallel.context)


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def _works(parallel: Parallel, ranks: int, batch: int, limits: Limits) -> bool:
    return not find_fault(parallel, ranks, limits) and batch % data_parallel(parallel, ranks) == 0
