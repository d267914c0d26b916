"""Collectives that autograd sees through, and the gradient sums that DDP and FSDP leave out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from evenstep.config.parallel import Replicated
from evenstep.parallel.dims import Group, ParallelDims, is_dtensor
from evenstep.torch_private import clone_if_view

# Collectives that autograd can see through. Each is paired with what its gradient needs.


Operation = Callable[[Tensor], Tensor]


def add_up(x: Tensor, group: ProcessGroup) -> Tensor:
    return _paired(x, partial(_sum, group=group), partial(_sum, group=group))


def own_part(x: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    return x.chunk(group.size(), dim)[group.rank()].contiguous()


def gather(x: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """For ranks that go on to do different work, so that their gradients add up."""
    forward = partial(_join, group=group, dim=dim)
    return _paired(x, forward, lambda gradient: own_part(_sum(gradient, group), group, dim))


def split_replica(x: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """For ranks that have all done the same work, and each need its whole gradient."""
    return _paired(x, partial(own_part, group=group, dim=dim), partial(_join, group=group, dim=dim))


def join_replica(x: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """For ranks that all go on to do the same work."""
    return _paired(x, partial(_join, group=group, dim=dim), partial(own_part, group=group, dim=dim))


def exchange(rows: Tensor, group: ProcessGroup, sent: list[int], received: list[int]) -> Tensor:
    """Send `sent[r]` of the rows to each rank r, and get `received[r]` from it."""
    return _paired(
        rows,
        partial(_all_to_all, group=group, sent=sent, received=received),
        partial(_all_to_all, group=group, sent=received, received=sent),
    )


def resplit(x: Tensor, group: ProcessGroup, split: int, join: int) -> Tensor:
    """From parts along the dimension `join` to parts along `split`."""
    one_each = [1] * group.size()
    parts = exchange(torch.stack(x.chunk(group.size(), split)), group, one_each, one_each)
    return torch.cat(parts.unbind(), join)


def _sum(x: Tensor, group: ProcessGroup) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _join(x: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    parts = [x.new_empty(x.shape) for _ in range(group.size())]
    dist.all_gather(parts, x.contiguous(), group=group)
    return torch.cat(parts, dim)


def _all_to_all(rows: Tensor, group: ProcessGroup, sent: list[int], received: list[int]) -> Tensor:
    arrived = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
    return arrived


def _paired(x: Tensor, forward: Operation, backward: Operation) -> Tensor:
    output: Tensor = _Paired.apply(x, forward, backward)  # type: ignore[no-untyped-call]
    return output


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, forward: Operation, backward: Operation) -> Tensor:
        context.paired = backward
        return clone_if_view(forward(x))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.paired(gradient), None, None


# Tells from the autograd graph whether tensor-parallel ranks share a tensor or each have a part.
#
# A gradient in a split region is partial and must be added up. One in a whole region must not.


Kind = Literal["whole", "split"]

_KEY = "evenstep.region"


class Sources(NamedTuple):
    kinds: set[Kind]
    """Of the nearest marked tensors that it was computed from."""
    leaves: set[Tensor]
    """The parameters that were used since those."""


def mark(value: object, kind: Kind) -> None:
    if isinstance(value, Tensor) and value.grad_fn:
        metadata: Any = value.grad_fn.metadata
        metadata[_KEY] = kind


def sources_of(tensor: Tensor) -> Sources:
    found, seen = Sources(set(), set()), set[Any]([None])
    pending: list[Any] = [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if _KEY in node.metadata:
            found.kinds.add(node.metadata[_KEY])
        elif hasattr(node, "variable"):
            found.leaves.add(node.variable)
        else:
            pending += [earlier for earlier, _ in node.next_functions]
    return found


# Gradient sums that neither DDP nor FSDP takes care of, made after the last backward pass.


BUCKET_BYTES = 25 * 2**20


class GradientSums:
    def __init__(
        self, grid: ParallelDims, names: list[str], held: Mapping[str, nn.Parameter]
    ) -> None:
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
