"""How the devices and the global batch are divided."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from evenstep.config.degrees import Limits, check_degrees, data_parallel, divisors, limits_in
from evenstep.config.parallel import Hybrid, Parallel, Sharded
from evenstep.config.settings import Settings
from evenstep.errors import UsageError

_MICRO_BATCHES_PER_DEVICE = 4
"""With so many, a pipeline's devices are idle for under a fifth of the step."""


class Place(NamedTuple):
    """A rank's coordinates. Those that talk the most are last, and so share a node."""

    pipeline: int
    data: int
    context: int
    tensor: int


@dataclass(frozen=True)
class Layout:
    parallel: Parallel
    nodes: int
    devices: int
    """On each node."""
    micro_batch: int
    eval_micro_batch: int
    accumulation: int

    @property
    def ranks(self) -> int:
        return self.nodes * self.devices

    @property
    def data_parallel(self) -> int:
        return data_parallel(self.parallel, self.ranks)

    @property
    def copies(self) -> int:
        """The ranks that compute with the same weights, each on its own tokens."""
        return self.data_parallel * self.parallel.context

    @property
    def shard_size(self) -> int:
        """How many of those split the weights between them."""
        if isinstance(self.parallel, Hybrid):
            in_a_node = math.gcd(self.copies, max(1, self.devices // self.parallel.tensor))
            return self.parallel.shard_size or in_a_node
        return self.copies if isinstance(self.parallel, Sharded) else 1

    @property
    def expert_shard_size(self) -> int:
        """The same among the ranks that have the same experts."""
        expert = self.parallel.expert
        return self.shard_size // math.gcd(self.shard_size, expert)

    @property
    def offloads_parameters(self) -> bool:
        return isinstance(self.parallel, Sharded) and self.parallel.offload_parameters

    @property
    def uses_fsdp(self) -> bool:
        return self.offloads_parameters or (isinstance(self.parallel, Sharded) and self.copies > 1)

    @property
    def uses_ddp(self) -> bool:
        """Where the model itself is cut, its copies add up their gradients without DDP."""
        parallel = self.parallel
        is_cut = max(parallel.tensor, parallel.pipeline, parallel.expert) > 1
        return not isinstance(parallel, Sharded) and self.copies > 1 and not is_cut

    @property
    def in_lockstep(self) -> bool:
        """Whether forward passes communicate, so that every rank must make equally many."""
        return self.uses_fsdp or self.parallel.needs_plan or self.parallel.sync_batch_norm

    def place(self, rank: int) -> Place:
        rest, tensor = divmod(rank, self.parallel.tensor)
        rest, context = divmod(rest, self.parallel.context)
        return Place(*divmod(rest, self.data_parallel), context, tensor)

    def smaller(self) -> list["Layout"]:
        """This layout, and then the same with each smaller micro-batch that works."""
        share = self.micro_batch * self.accumulation
        follows = self.eval_micro_batch == self.micro_batch
        return [
            replace(
                self,
                micro_batch=size,
                eval_micro_batch=size if follows else self.eval_micro_batch,
                accumulation=share // size,
            )
            for size in reversed(_micro_batches(self.parallel, share))
            if size <= self.micro_batch
        ]


def make_layout(settings: Settings, limits: Limits | None = None) -> Layout:
    """For `hardware.micro_batch_size=auto`, the largest that may be chosen."""
    hardware, parallel, batch = settings.hardware, settings.parallel, settings.train.batch_size
    nodes, devices = hardware.nodes or 1, hardware.devices or 1
    check_degrees(parallel, nodes * devices, batch, limits or limits_in(settings))
    sharing = data_parallel(parallel, nodes * devices)
    micro = None if hardware.micro_batch_size == "auto" else hardware.micro_batch_size
    if batch % (sharing * (micro or 1)):
        raise UsageError(_explain_misfit(batch, micro, sharing, nodes * devices // sharing))
    share = batch // sharing
    sizes = _micro_batches(parallel, share)
    if micro and micro not in sizes:
        raise UsageError(
            f"hardware.micro_batch_size={micro} makes {share // micro} micro-batches, which "
            f"parallel.schedule=interleaved cannot deal out evenly to parallel.pipeline="
            f"{parallel.pipeline} devices. Use hardware.micro_batch_size={_nearest(sizes, micro)}, "
            "or parallel.schedule=1f1b."
        )
    wanted = _MICRO_BATCHES_PER_DEVICE * parallel.pipeline if parallel.pipeline > 1 else 1
    micro = micro or max((size for size in sizes if share // size >= wanted), default=sizes[0])
    eval_micro = hardware.eval_micro_batch_size or micro
    return Layout(parallel, nodes, devices, micro, eval_micro, accumulation=share // micro)


def _micro_batches(parallel: Parallel, share: int) -> list[int]:
    def makes_whole_rounds(count: int) -> bool:
        return count % max(1, count // parallel.pipeline) == 0

    is_interleaved = parallel.schedule == "interleaved"
    return [s for s in divisors(share) if not is_interleaved or makes_whole_rounds(share // s)]


def _explain_misfit(batch: int, micro: int | None, sharing: int, per_copy: int) -> str:
    unit = sharing * (micro or 1)
    devices = f"{sharing} {'data-parallel ' * (per_copy > 1)}device{'s' * (sharing != 1)}"
    product = f"hardware.micro_batch_size={micro} × {devices} = {unit}" if micro else devices
    fixes = []
    if micro and batch % sharing == 0:
        fixes.append(f"hardware.micro_batch_size={_nearest(divisors(batch // sharing), micro)}")
    if sharing > 1 and batch % (micro or 1) == 0:
        counts = [per_copy * count for count in divisors(batch // (micro or 1))]
        fixes.append(f"hardware.devices={_nearest(counts, sharing * per_copy)} in all")
    lower = batch - batch % unit
    batches = " or ".join(str(size) for size in (lower, lower + unit) if size)
    fixes.append(f"train.batch_size={batches} (which changes the result)")
    return f"train.batch_size={batch} is not a multiple of {product}. Use {'; or '.join(fixes)}."


def _nearest(options: list[int], wanted: int) -> str:
    nearest = [d for d in options if d < wanted][-1:] + [d for d in options if d > wanted][:1]
    return " or ".join(map(str, nearest))
