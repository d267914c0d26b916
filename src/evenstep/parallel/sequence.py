"""Context and sequence parallel: in the blocks, each rank has a part of every sequence.

Hidden states are `[batch, length, ...]`. For attention, context parallel trades its part of the
positions for a part of the heads. Any kernel then works, and causal work is shared evenly.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from evenstep.errors import UsageError
from evenstep.parallel import collectives
from evenstep.parallel.collectives import mark
from evenstep.parallel.dims import ParallelDims
from evenstep.parallel.plan import Parts
from evenstep.parallel.surgery import wrap_forward
from evenstep.torch_private import tree_map_only

_LENGTH = 1
_HEADS, _ATTENDED_LENGTH = 1, 2


def split_sequences(parts: Parts, dims: ParallelDims) -> None:
    """Splits the sequence before the first block, and joins it after the last."""
    blocks = list(parts.blocks.values())
    blocks[0].register_forward_pre_hook(partial(_split, dims))
    blocks[-1].register_forward_hook(partial(_join, dims))
    for module in set(parts.whole_sequence.values()):
        wrap_forward(module, partial(_on_whole_sequence, dims.sequence))
    if dims.context:
        for module in set(parts.attention.values()):
            wrap_forward(module, partial(_on_own_heads, dims.context))


def _split(dims: ParallelDims, _block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    hidden, *others = inputs
    count = math.prod(group.size() for group in dims.sequence)
    if hidden.shape[_LENGTH] % count:
        raise UsageError(
            f"A sequence of length {hidden.shape[_LENGTH]:,} cannot be split into {count} equal "
            f"parts. Pad sequences to a multiple of {count}, or do without parallel.context and "
            "parallel.sequence."
        )
    if dims.context:
        hidden = collectives.own_part(hidden, dims.context, _LENGTH)
    if dims.tensor and dims.parallel.sequence:
        hidden = collectives.split_replica(hidden, dims.tensor, _LENGTH)
    return hidden, *others


def _join(dims: ParallelDims, _block: nn.Module, _inputs: Any, output: Any) -> Any:
    hidden, *others = output if isinstance(output, tuple) else (output,)
    if dims.tensor and dims.parallel.sequence:
        hidden = collectives.join_replica(hidden, dims.tensor, _LENGTH)
        mark(hidden, "whole")
    if dims.context and not dims.splits_targets:
        hidden = collectives.gather(hidden, dims.context, _LENGTH)
    return (hidden, *others) if isinstance(output, tuple) else hidden


def _on_whole_sequence(
    groups: list[ProcessGroup], forward: Callable[..., Any], x: Tensor, /, *more: Any, **named: Any
) -> Any:
    for group in reversed(groups):
        x = collectives.gather(x, group, _LENGTH)
    output = forward(x, *more, **named)
    for group in groups:
        own_part = partial(collectives.own_part, group=group, dim=_LENGTH)
        output = tree_map_only(Tensor, own_part, output)
    return output


def _on_own_heads(
    group: ProcessGroup, forward: Callable[..., Tensor], /, *inputs: Any, **named: Any
) -> Tensor:
    def trade(x: Tensor) -> Tensor:
        # Grouped keys and values may have fewer heads than there are ranks.
        repeats = group.size() // math.gcd(x.shape[_HEADS], group.size())
        x = x.repeat_interleave(repeats, _HEADS) if repeats > 1 else x
        return collectives.resplit(x, group, split=_HEADS, join=_ATTENDED_LENGTH)

    if len(inputs) < 3 or inputs[0].ndim != 4 or inputs[0].shape[_HEADS] % group.size():
        raise UsageError(
            "parallel.plan.attention: these modules must be called with a query, a key and a "
            "value of shape [batch, heads, length, width], with heads a multiple of "
            f"parallel.context={group.size()}."
        )
    output = forward(*map(trade, inputs[:3]), *inputs[3:], **named)
    return collectives.resplit(output, group, split=_ATTENDED_LENGTH, join=_HEADS)
