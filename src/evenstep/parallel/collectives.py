"""Differentiable collectives, and the gradient all-reduces that DDP and FSDP leave out."""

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

Operation = Callable[[Tensor], Tensor]


def add_up(x: Tensor, group: ProcessGroup) -> Tensor:
    """All-reduces `x`, and its gradient too, to any order."""
    return _paired(x, partial(_sum, group=group), partial(add_up, group=group))


def own_part(x: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """Returns this rank's chunk of `x` along `dim`, without communication."""
    return x.chunk(group.size(), dim)[group.rank()].contiguous()


def gather(x: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """All-gathers `x` for ranks that go on to do different work, so their gradients add up."""
    forward = partial(_join, group=group, dim=dim)
    return _paired(x, forward, lambda gradient: own_part(_sum(gradient, group), group, dim))


def split_replica(x: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """Takes this rank's chunk of a replicated `x`, and all-gathers the gradient."""
    return _paired(x, partial(own_part, group=group, dim=dim), partial(_join, group=group, dim=dim))


def join_replica(x: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """All-gathers `x` for ranks that go on to do the same work, so the gradient is just split."""
    return _paired(x, partial(_join, group=group, dim=dim), partial(own_part, group=group, dim=dim))


def exchange(rows: Tensor, group: ProcessGroup, sent: list[int], received: list[int]) -> Tensor:
    """Sends `sent[r]` of the rows to each rank r, and gets `received[r]` from it."""
    return _paired(
        rows,
        partial(_all_to_all, group=group, sent=sent, received=received),
        partial(_all_to_all, group=group, sent=received, received=sent),
    )


def resplit(x: Tensor, group: ProcessGroup, split: int, join: int) -> Tensor:
    """Turns shards along the dimension `join` into shards along `split`, by an all-to-all."""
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
    """Returns `forward(x)`, whose gradient autograd takes with `backward`."""
    output: Tensor = _Paired.apply(x, forward, backward)  # type: ignore[no-untyped-call]
    return output


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Operation, backward: Operation) -> Tensor:
        ctx.paired = backward
        return clone_if_view(forward(x))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.paired(gradient), None, None


# Tells from the autograd graph whether tensor-parallel ranks share a tensor or each have a part.
#
# A gradient in a split region is partial and must be added up. One in a whole region must not.


Kind = Literal["whole", "split"]

_KEY = "evenstep.region"


class Sources(NamedTuple):
    """What a tensor was computed from, as far back as the nearest marked tensors."""

    kinds: set[Kind]
    """The regions of those marked tensors."""
    leaves: set[Tensor]
    """The parameters that were used since those."""


def mark(value: object, kind: Kind) -> None:
    """Notes on a tensor's autograd node whether it is in a whole or a split region."""
    if isinstance(value, Tensor) and value.grad_fn:
        metadata: Any = value.grad_fn.metadata
        metadata[_KEY] = kind


def sources_of(tensor: Tensor) -> Sources:
    """Walks the autograd graph back from `tensor` to the nearest marks."""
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


# Gradient all-reduces.


BUCKET_BYTES = 25 * 2**20


class GradientSums:
    """The all-reduces that neither DDP nor FSDP makes, run after a step's last backward pass."""

    def __init__(
        self, dims: ParallelDims, names: list[str], held: Mapping[str, nn.Parameter]
    ) -> None:
        """Takes the `names` of all ranks' trained parameters, and those `held` by this rank."""
        self._world, self._names, self._held = dims.world, names, held
        parallel = dims.parallel
        self._bytes = (
            parallel.bucket_size.bytes if isinstance(parallel, Replicated) else BUCKET_BYTES
        )
        self._sums: list[tuple[ProcessGroup, set[str]]] = []
        self.sharded: set[nn.Parameter] = set()
        """FSDP's parameters. They get a gradient even if unused, so `seen` tells of their use."""
        self.seen: set[nn.Parameter] = set()

    def add(self, group: Group, names: set[str]) -> None:
        """Registers gradients to sum over `group`.

        `names` may still grow, as the model shows how it uses its parameters.
        """
        if group:
            self._sums.append((group, names))

    def settle_unused(self) -> None:
        """Leaves a parameter without a gradient only if no rank has used it, as on one device."""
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
    """Returns the gradient of this rank's shard. Changing it changes the parameter's."""
    gradient = parameter.grad
    if not is_dtensor(gradient):
        return gradient
    assert is_dtensor(parameter)
    if gradient.placements != parameter.placements:
        parameter.grad = gradient = gradient.redistribute(placements=parameter.placements)
    return gradient.to_local()


@torch.no_grad()
def _add_up(parameters: Sequence[nn.Parameter], group: ProcessGroup, size: int) -> None:
    """All-reduces the gradients, in buckets of about `size` bytes."""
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
