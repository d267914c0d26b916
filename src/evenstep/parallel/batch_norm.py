"""Synchronised batch norm, over the micro-batches of several ranks. torch's own needs a GPU."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from evenstep.errors import UsageError
from evenstep.parallel.collectives import add_up
from evenstep.parallel.surgery import wrap_forward
from evenstep.side_outputs import counted_samples
from evenstep.torch_private import BatchNormBase


def batch_norms(model: nn.Module) -> dict[str, BatchNormBase]:
    return {name: m for name, m in model.named_modules() if isinstance(m, BatchNormBase)}


def check_has_batch_norm(model: nn.Module) -> None:
    if not batch_norms(model):
        raise UsageError("parallel.sync_batch_norm=true: the model has no batch norm. Remove it.")


def synchronise(model: nn.Module, group: ProcessGroup) -> None:
    """Makes each batch norm take its training statistics over all ranks of `group`."""
    for norm in batch_norms(model).values():
        wrap_forward(norm, partial(_normalise, norm, group))


def _normalise(
    norm: BatchNormBase, group: ProcessGroup, forward: Callable[[Tensor], Tensor], x: Tensor
) -> Tensor:
    if not norm.training:
        return forward(x)
    channels_last = x.movedim(1, -1).to(torch.promote_types(x.dtype, torch.float32))
    values = channels_last[: counted_samples()].flatten(0, -2)
    sums = add_up(torch.cat([values.sum(0), values.new_full((1,), len(values))]), group)
    count = sums[-1].detach().clamp(min=1)
    mean = sums[:-1] / count
    # In a second pass, since a difference of squares cancels when the mean is large.
    variance = add_up((values - mean).square().sum(0), group) / count
    _track(norm, mean.detach(), variance.detach() * count / (count - 1).clamp(min=1))
    output = (channels_last - mean) * (variance + norm.eps).rsqrt()
    if norm.weight is not None:
        output = output * norm.weight
    if norm.bias is not None:
        output = output + norm.bias
    return output.movedim(-1, 1).to(x.dtype)


def _track(norm: BatchNormBase, mean: Tensor, variance: Tensor) -> None:
    """Updates the running statistics as the layer itself would."""
    if norm.running_mean is None or norm.running_var is None or norm.num_batches_tracked is None:
        return
    seen = norm.num_batches_tracked.add_(1)
    rate = 1 / int(seen) if norm.momentum is None else norm.momentum
    for running, new in ((norm.running_mean, mean), (norm.running_var, variance)):
        running.lerp_(new.to(running.dtype), rate)
