"""Gradient sums that neither DDP nor FSDP takes care of, made after the last backward pass."""

from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from evenstep.config.parallel import Replicated
from evenstep.engine.parallel.dtensors import is_dtensor
from evenstep.engine.parallel.grid import Grid, Group

BUCKET_BYTES = 25 * 2**20


class GradientSums:
    def __init__(self, grid: Grid, names: list[str], held: Mapping[str, nn.Parameter]) -> None:
        """`names` are those of all trained parameters, on whichever rank."""
        self._world, self._names, self._held = grid.world, names, held
        parallel = grid.parallel
        self._bytes = (
            parallel.bucket_size.bytes if isinstance(parallel, Replicated) else BUCKET_BYTES
        )
        self._sums: list[tuple[ProcessGroup, set[str]]] = []
        self.sharded: set[nn.Parameter] = set()
        """Those whose use is told through `seen`, since FSDP gives them a gradient either way."""
        self.seen: set[nn.Parameter] = set()

    def add(self, group: Group, names: set[str]) -> None:
        """`names` may still grow, as the model shows how it uses its parameters."""
        if group:
            self._sums.append((group, names))

    def settle_unused(self) -> None:
        """As on one device, a parameter has no gradient only if no rank has used it."""
        flags = self._world.anyone(*(self._is_used(self._held.get(name)) for name in self._names))
        for name, is_used in zip(self._names, flags, strict=True):
            if (parameter := self._held.get(name)) is None:
                continue
            if not is_used:
                parameter.grad = None
            elif parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self.seen.clear()

    def add_up(self) -> None:
        for group, names in self._sums:
            _add_up([p for name, p in self._held.items() if name in names], group, self._bytes)

    def _is_used(self, parameter: nn.Parameter | None) -> bool:
        if parameter in self.sharded:
            return parameter in self.seen
        return parameter is not None and parameter.grad is not None


def local_gradient(parameter: Tensor) -> Tensor | None:
    """Of this rank's piece. Changing it changes the gradient."""
    gradient = parameter.grad
    if not is_dtensor(gradient):
        return gradient
    assert is_dtensor(parameter)
    if gradient.placements != parameter.placements:
        parameter.grad = gradient = gradient.redistribute(placements=parameter.placements)
    return gradient.to_local()


@torch.no_grad()
def _add_up(parameters: Sequence[nn.Parameter], group: ProcessGroup, size: int) -> None:
    """In messages of about `size` bytes."""
    gradients = [g for parameter in parameters if (g := local_gradient(parameter)) is not None]
    for bucket in _buckets(gradients, size):
        flat = torch.cat([gradient.flatten() for gradient in bucket])
        dist.all_reduce(flat, group=group)
        for gradient, total in zip(bucket, flat.split([g.numel() for g in bucket]), strict=True):
            gradient.copy_(total.view(gradient.shape))


def _buckets(tensors: list[Tensor], size: int) -> Iterator[list[Tensor]]:
    for kind in dict.fromkeys((tensor.device, tensor.dtype) for tensor in tensors):
        bucket, filled = [], 0
        for tensor in (t for t in tensors if (t.device, t.dtype) == kind):
            bucket.append(tensor)
            filled += tensor.nbytes
            if filled >= size:
                yield bucket
                bucket, filled = [], 0
        if bucket:
            yield bucket
