"""How the global batch is divided among devices and forward passes."""

import math
from dataclasses import dataclass

from evenstep.config.settings import Settings
from evenstep.errors import UsageError


@dataclass(frozen=True)
class Layout:
    nodes: int
    devices: int
    """On each node."""
    micro_batch: int
    eval_micro_batch: int
    accumulation: int

    @property
    def data_parallel(self) -> int:
        return self.nodes * self.devices


def make_layout(settings: Settings) -> Layout:
    hardware, batch = settings.hardware, settings.train.batch_size
    nodes, devices = hardware.nodes or 1, hardware.devices or 1
    ranks, micro = nodes * devices, hardware.micro_batch_size
    if batch % (ranks * (micro or 1)):
        raise UsageError(_explain_misfit(batch, micro, ranks))
    micro = micro or batch // ranks
    eval_micro = hardware.eval_micro_batch_size or micro
    return Layout(nodes, devices, micro, eval_micro, accumulation=batch // (ranks * micro))


def _explain_misfit(batch: int, micro: int | None, ranks: int) -> str:
    unit = ranks * (micro or 1)
    devices = f"{ranks} device{'s' * (ranks != 1)}"
    product = f"hardware.micro_batch_size={micro} × {devices} = {unit}" if micro else devices
    fixes = []
    if micro and batch % ranks == 0:
        fixes.append(f"hardware.micro_batch_size={_nearest_divisors(batch // ranks, micro)}")
    if ranks > 1 and batch % (micro or 1) == 0:
        fixes.append(f"hardware.devices={_nearest_divisors(batch // (micro or 1), ranks)} in all")
    lower = batch - batch % unit
    batches = " or ".join(str(size) for size in (lower, lower + unit) if size)
    fixes.append(f"train.batch_size={batches} (which changes the result)")
    return f"train.batch_size={batch} is not a multiple of {product}. Use {'; or '.join(fixes)}."


def _nearest_divisors(number: int, wanted: int) -> str:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    divisors = sorted({*small, *(number // d for d in small)})
    nearest = [d for d in divisors if d < wanted][-1:] + [d for d in divisors if d > wanted][:1]
    return " or ".join(map(str, nearest))
