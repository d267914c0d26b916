"""Runs micro-batches one after another through the whole model, under DDP, FSDP or neither."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from evenstep.config.parallel import Replicated, Sharded
from evenstep.engine.parallel.grid import Grid
from evenstep.engine.passes import Pass
from evenstep.engine.precision import call
from evenstep.protocols import MicroBatch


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

    def __init__(self, root: nn.Module, grid: Grid) -> None:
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

    def rehearse(self, stand_in: MicroBatch, work: Pass) -> None:
        self.run([stand_in], work)

    def run(self, batches: Sequence[MicroBatch], work: Pass) -> None:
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
