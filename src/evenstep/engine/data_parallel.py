"""parallel=ddp: a copy of the model on each rank."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from evenstep.engine.world import World


class Replicas:
    def __init__(self, model: nn.Module, world: World) -> None:
        self._model, self._ddp = model, None
        self.gradient_divisor = world.size
        """DDP averages the ranks' gradients, where the engine needs their sum."""
        if world.size > 1:
            # A model that trains on one device must train on several, unused parameters or not.
            # Looking for them also stops DDP from regrouping its buckets after the first step,
            # which would make a resumed run add gradients in another order than an unbroken one.
            self._ddp = DistributedDataParallel(_Exposing(model), find_unused_parameters=True)

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """The forward pass of training."""
        return self._ddp(*inputs, **named)[0] if self._ddp else self._model(*inputs, **named)

    def accumulating(self, more_to_come: bool) -> AbstractContextManager[Any]:
        """Gradients are exchanged once, after a step's last micro-batch."""
        return self._ddp.no_sync() if self._ddp and more_to_come else nullcontext()

    def align_buffers(self) -> None:
        """Every rank evaluates with the batch statistics that are saved: the main rank's."""
        if self._ddp:
            for buffer in self._model.buffers():
                shared = buffer.contiguous()
                dist.broadcast(shared, src=0)
                buffer.copy_(shared)


class _Exposing(nn.Module):
    """DDP finds the parameters in use from the output's tensors, but looks only in containers."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, /, *inputs: Any, **named: Any) -> tuple[Any, list[Any]]:
        output = self.model(*inputs, **named)
        return output, list(getattr(output, "__dict__", {}).values())
