"""Collectives that autograd can see through. Each is paired with what its gradient needs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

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
        output = forward(x)
        return output.clone() if output._is_view() else output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.paired(gradient), None, None
