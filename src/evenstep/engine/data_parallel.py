"""parallel=ddp: a copy of the model on each rank."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from evenstep.engine.world import World


class Replicas:
    def __init__(self, model: nn.Module, world: World) -> None:
        self._model, self._is_plain = model, world.size == 1
        self.module = model
        """What training calls."""
        self.gradient_divisor = world.size
        """DDP averages the ranks' gradients, where the engine needs their sum."""
        if not self._is_plain:
            # A model that trains on one device must train on several, unused parameters or not.
            # Looking for them also stops DDP from regrouping its buckets after the first step,
            # which would make a resumed run add gradients in another order than an unbroken one.
            self.module = DistributedDataParallel(model, find_unused_parameters=True)

    def accumulating(self, more_to_come: bool) -> AbstractContextManager[Any]:
        """Gradients are exchanged once, after a step's last micro-batch."""
        if more_to_come and isinstance(self.module, DistributedDataParallel):
            return self.module.no_sync()
        return nullcontext()

    def align_buffers(self) -> None:
        """Every rank evaluates with the batch statistics that are saved: the main rank's."""
        if not self._is_plain:
            for buffer in self._model.buffers():
                shared = buffer.contiguous()
                dist.broadcast(shared, src=0)
                buffer.copy_(shared)
