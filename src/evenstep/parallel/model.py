"""One rank's part of a parallelized model, and how micro-batches run through it."""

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
from evenstep.errors import UsageError, listing
from evenstep.parallel.collectives import GradientSums
from evenstep.parallel.dims import ParallelDims, ParamShard, held_first, is_dtensor, shard_of
from evenstep.parallel.surgery import bare_name
from evenstep.protocols import MicroBatch, Shard, Stored, call
from evenstep.seeding import preserving_randomness

if TYPE_CHECKING:
    from evenstep.parallel.pipeline import Pipeline


@dataclass
class ParallelModel:
    """One rank's part of a model, with the same methods on every layout."""

    module: nn.Module
    fsdp_units: list[Any]
    runner: "SequentialRunner | Pipeline"
    dims: ParallelDims
    sums: GradientSums
    param_shards: dict[str, ParamShard]
    _warmed_up: set[bool] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._by_ddp = self.dims.layout.uses_ddp
        self.gradient_divisor = self.dims.world.size if self._by_ddp else 1
        """Undoes the mean: DDP averages the ranks' gradients, where the engine needs their sum."""
        self._saved_buffers = self.module.state_dict().keys() & dict(self.module.named_buffers())

    def train(self, batches: Sequence[MicroBatch], ctx: ForwardContext) -> None:
        """Runs forward and backward, and leaves on each parameter its gradient over all ranks."""
        if not self._by_ddp:  # DDP does this itself.
            self.align_buffers()
        with ctx.sharded_loss():
            self._run(batches, ctx)
        if not self.dims.parallel.unused_parameters:
            self._check_all_are_used()
        elif self.dims.world.size > 1 and not self._by_ddp:
            self.sums.settle_unused()
        self.sums.add_up()

    def evaluate(self, batches: Sequence[MicroBatch], ctx: ForwardContext) -> None:
        """Runs the forward passes. Their metrics go to `ctx`."""
        self._run(batches, ctx)

    def release(self) -> None:
        """Frees the weights that FSDP keeps gathered without a backward pass, as they go stale."""
        for unit in self.fsdp_units:
            unit.reshard()

    def align_buffers(self) -> None:
        """Gives every rank the buffers that are saved: those of the first replica."""
        if self.dims.copies:
            for name in sorted(self._saved_buffers):
                buffer = self.module.get_buffer(name)
                shared = buffer.contiguous()
                dist.broadcast(shared, group=self.dims.copies, group_src=0)
                buffer.copy_(shared)

    def state(self) -> dict[str, Shard]:
        """Returns the shards that this rank is to save, under the plain model's names."""
        shards = {bare_name(name): shard_of(t) for name, t in self.module.state_dict().items()}
        first = held_first(shards, self.dims.world)
        return {name: shard for name, shard in shards.items() if name in first}

    def load_state(self, state: Mapping[str, Stored]) -> None:
        """Loads this rank's shards from whole stored tensors, skipping names that they lack."""
        plain: dict[str, Tensor] = {}
        for name, tensor in self.module.state_dict().items():
            if bare_name(name) not in state:
                continue
            if is_dtensor(tensor):
                shard = shard_of(tensor)
                shard.values.copy_(state[bare_name(name)][shard.region])
            else:
                plain[name] = state[bare_name(name)][()]
        self.module.load_state_dict(plain, strict=False)

    def _run(self, batches: Sequence[MicroBatch], ctx: ForwardContext) -> None:
        if ctx.training not in self._warmed_up and self.runner.needs_warm_up(ctx.training):
            self._warmed_up.add(ctx.training)
            self._warm_up(
                batches[0]._replace(size=0), replace(ctx, accumulator=MetricAccumulator())
            )
        self.runner.run(batches, ctx)

    def _warm_up(self, dummy: MicroBatch, ctx: ForwardContext) -> None:
        """Runs a warm-up pass that leaves no trace, so that a first step is like any other."""
        buffers = {name: self.module.get_buffer(name).clone() for name in self._saved_buffers}
        with preserving_randomness(self.dims.world.device):
            self.runner.warm_up(dummy, ctx)
        if ctx.training and not self.dims.parallel.unused_parameters:
            self._check_all_are_used()
        with torch.no_grad():
            for name, values in buffers.items():
                self.module.get_buffer(name).copy_(values)
        for shard in self.param_shards.values():
            shard.parameter.grad = None
        self.sums.seen.clear()

    def _check_all_are_used(self) -> None:
        if unused := [
            name for name, held in self.param_shards.items() if held.parameter.grad is None
        ]:
            raise UsageError(
                f"parallel.unused_parameters=false: no gradient reached {listing(unused, 4)}. "
                "Set it to true, or list these in optimizer.freeze."
            )


class RootWrapper(nn.Module):
    """Wraps the whole model for DDP and FSDP.

    They hook the output's tensors, but look for them only in containers, so it also returns the
    output's attributes as a list.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Any) -> tuple[Any, list[Any]]:
        output = call(self.model, inputs)
        return output, list(getattr(output, "__dict__", {}).values())


class SequentialRunner:
    """Runs micro-batches one after another through the whole model, under DDP, FSDP or neither."""

    evaluated_together = 1

    def __init__(self, root: nn.Module, dims: ParallelDims) -> None:
        self._root: Any = root
        self._ddp, parallel = None, dims.parallel
        syncs_once = isinstance(parallel, Sharded) and parallel.syncs_once
        self._syncs_once = syncs_once and dims.layout.uses_fsdp
        if dims.layout.uses_ddp:
            assert isinstance(parallel, Replicated)
            self._ddp = DistributedDataParallel(
                root,
                bucket_cap_mb=parallel.bucket_size.bytes / 2**20,
                find_unused_parameters=parallel.unused_parameters,
                gradient_as_bucket_view=True,
            )
        self._is_bare = not self._ddp and not dims.layout.uses_fsdp
        # Unless it looks for unused parameters, DDP regroups its buckets after the first step.
        # A resumed run would then add gradients in another order than an unbroken one.
        self._regroups = self._ddp is not None and not parallel.unused_parameters

    def needs_warm_up(self, training: bool) -> bool:
        return training and self._regroups

    def warm_up(self, dummy: MicroBatch, ctx: ForwardContext) -> None:
        self.run([dummy], ctx)

    def run(self, batches: Sequence[MicroBatch], ctx: ForwardContext) -> None:
        module = self._ddp if self._ddp and ctx.training else self._root
        for number, batch in enumerate(batches, start=1):
            forward = partial(self._forward, module, ctx.input_of(batch))
            if not ctx.training:
                ctx.run(batch, forward)
                continue
            with self._gradient_sync(is_last=number == len(batches)):
                ctx.run(batch, forward).backward()

    def _gradient_sync(self, is_last: bool) -> AbstractContextManager[Any]:
        """Returns a context that defers the gradient sync to the last micro-batch, where it can."""
        if self._syncs_once:
            self._root.set_requires_gradient_sync(is_last)
        return self._ddp.no_sync() if self._ddp and not is_last else nullcontext()

    def _forward(self, module: nn.Module, inputs: Any) -> Any:
        return call(self._root.model, inputs) if self._is_bare else module(inputs)[0]
