"""One rank's share of a model, and running micro-batches through it."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from evenstep.config.parallel import Replicated, Sharded
from evenstep.engine.passes import ForwardContext, MetricAccumulator
from evenstep.engine.precision import call
from evenstep.errors import UsageError, listing
from evenstep.parallel.collectives import GradientSums
from evenstep.parallel.dims import ParallelDims, ParamShard, held_first, is_dtensor, piece_of
from evenstep.parallel.surgery import bare_name
from evenstep.protocols import MicroBatch, Shard, Stored
from evenstep.seeding import preserving_randomness

if TYPE_CHECKING:
    from evenstep.parallel.pipeline import Pipeline


# Runs micro-batches one after another through the whole model, under DDP, FSDP or neither.


class Whole(nn.Module):
    """DDP and FSDP hook the output's tensors, but look for them only in containers."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Any) -> tuple[Any, list[Any]]:
        output = call(self.model, inputs)
        return output, list(getattr(output, "__dict__", {}).values())


class Direct:
    evaluated_together = 1

    def __init__(self, root: nn.Module, grid: ParallelDims) -> None:
        self._root: Any = root
        self._ddp, parallel = None, grid.parallel
        syncs_once = isinstance(parallel, Sharded) and parallel.syncs_once
        self._syncs_once = syncs_once and grid.layout.uses_fsdp
        if grid.layout.uses_ddp:
            assert isinstance(parallel, Replicated)
            self._ddp = DistributedDataParallel(
                root,
                bucket_cap_mb=parallel.bucket_size.bytes / 2**20,
                find_unused_parameters=parallel.unused_parameters,
                gradient_as_bucket_view=True,
            )
        self._is_bare = not self._ddp and not grid.layout.uses_fsdp
        # Unless it looks for unused parameters, DDP regroups its buckets after the first step.
        # A resumed run would then add gradients in another order than an unbroken one.
        self._regroups = self._ddp is not None and not parallel.unused_parameters

    def needs_rehearsal(self, training: bool) -> bool:
        return training and self._regroups

    def rehearse(self, stand_in: MicroBatch, work: ForwardContext) -> None:
        self.run([stand_in], work)

    def run(self, batches: Sequence[MicroBatch], work: ForwardContext) -> None:
        module = self._ddp if self._ddp and work.training else self._root
        for number, batch in enumerate(batches, start=1):
            forward = partial(self._forward, module, work.input_of(batch))
            if not work.training:
                work.run(batch, forward)
                continue
            with self._exchanging(is_last=number == len(batches)):
                work.run(batch, forward).backward()

    def _exchanging(self, is_last: bool) -> AbstractContextManager[Any]:
        if self._syncs_once:
            self._root.set_requires_gradient_sync(is_last)
        return self._ddp.no_sync() if self._ddp and not is_last else nullcontext()

    def _forward(self, module: nn.Module, inputs: Any) -> Any:
        return call(self._root.model, inputs) if self._is_bare else module(inputs)[0]


# One rank's share of a model, whatever the layout.


@dataclass
class ParallelModel:
    module: nn.Module
    fsdp_units: list[Any]
    runner: "Direct | Pipeline"
    grid: ParallelDims
    sums: GradientSums
    holdings: dict[str, ParamShard]
    _rehearsed: set[bool] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._by_ddp = self.grid.layout.uses_ddp
        self.gradient_divisor = self.grid.world.size if self._by_ddp else 1
        """DDP averages the ranks' gradients, where the engine needs their sum."""
        self._saved_buffers = self.module.state_dict().keys() & dict(self.module.named_buffers())

    def train(self, batches: Sequence[MicroBatch], work: ForwardContext) -> None:
        """Leaves on each parameter its gradient over the batches of all ranks."""
        if not self._by_ddp:  # DDP does this itself.
            self.align_buffers()
        with work.sharded_loss():
            self._run(batches, work)
        if not self.grid.parallel.unused_parameters:
            self._check_all_are_used()
        elif self.grid.world.size > 1 and not self._by_ddp:
            self.sums.settle_unused()
        self.sums.add_up()

    def evaluate(self, batches: Sequence[MicroBatch], work: ForwardContext) -> None:
        self._run(batches, work)

    def release(self) -> None:
        """Without a backward pass FSDP keeps some weights gathered, and they would go stale."""
        for unit in self.fsdp_units:
            unit.reshard()

    def align_buffers(self) -> None:
        """Every rank computes with the buffers that are saved: those of the first copy."""
        if self.grid.copies:
            for name in sorted(self._saved_buffers):
                buffer = self.module.get_buffer(name)
                shared = buffer.contiguous()
                dist.broadcast(shared, group=self.grid.copies, group_src=0)
                buffer.copy_(shared)

    def state(self) -> dict[str, Shard]:
        """The pieces that this rank is to save, under the bare module's names."""
        pieces = {bare_name(name): piece_of(t) for name, t in self.module.state_dict().items()}
        first = held_first(pieces, self.grid.world)
        return {name: piece for name, piece in pieces.items() if name in first}

    def load_state(self, state: Mapping[str, Stored]) -> None:
        plain: dict[str, Tensor] = {}
        for name, tensor in self.module.state_dict().items():
            if bare_name(name) not in state:
                continue
            if is_dtensor(tensor):
                piece = piece_of(tensor)
                piece.values.copy_(state[bare_name(name)][piece.region])
            else:
                plain[name] = state[bare_name(name)][()]
        self.module.load_state_dict(plain, strict=False)

    def _run(self, batches: Sequence[MicroBatch], work: ForwardContext) -> None:
        if work.training not in self._rehearsed and self.runner.needs_rehearsal(work.training):
            self._rehearsed.add(work.training)
            self._rehearse(batches[0]._replace(size=0), replace(work, tally=MetricAccumulator()))
        self.runner.run(batches, work)

    def _rehearse(self, stand_in: MicroBatch, work: ForwardContext) -> None:
        """A pass that leaves no trace, so that a first step is like any other."""
        buffers = {name: self.module.get_buffer(name).clone() for name in self._saved_buffers}
        with preserving_randomness(self.grid.world.device):
            self.runner.rehearse(stand_in, work)
        if work.training and not self.grid.parallel.unused_parameters:
            self._check_all_are_used()
        with torch.no_grad():
            for name, values in buffers.items():
                self.module.get_buffer(name).copy_(values)
        for holding in self.holdings.values():
            holding.parameter.grad = None
        self.sums.seen.clear()

    def _check_all_are_used(self) -> None:
        if unused := [name for name, held in self.holdings.items() if held.parameter.grad is None]:
            raise UsageError(
                f"parallel.unused_parameters=false: no gradient reached {listing(unused, 4)}. "
                "Set it to true, or list these in optimizer.freeze."
            )
