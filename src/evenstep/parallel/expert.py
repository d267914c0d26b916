"""Expert parallel: each rank holds some of the experts, and tokens travel to them and back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from evenstep.parallel.collectives import exchange
from evenstep.parallel.dims import ParallelDims
from evenstep.parallel.plan import Parts
from evenstep.parallel.surgery import wrap_forward
from evenstep.torch_private import parameter_table


def shard_experts(parts: Parts, dims: ParallelDims) -> None:
    """Shards each experts module over the expert group, and routes its tokens there and back."""
    assert dims.expert_mesh and dims.expert
    mesh = dims.expert_mesh["expert"]
    for experts in dict.fromkeys(parts.experts.values()):
        for module in experts.modules():
            for name, whole in list(module.named_parameters(recurse=False)):
                own = distribute_tensor(whole.detach(), mesh, [Shard(0)], src_data_rank=None)
                setattr(module, name, nn.Parameter(own, whole.requires_grad))
        wrap_forward(experts, partial(_dispatch, experts, dims.expert))


def _dispatch(
    experts: nn.Module,
    group: ProcessGroup,
    forward: Callable[[Tensor, list[int]], Tensor],
    rows: Tensor,
    counts: list[int],
) -> Tensor:
    """Sends rows to their experts' ranks, runs the local experts, and brings the outputs back."""
    leaving = torch.tensor(counts, device=rows.device).view(group.size(), -1)
    arriving = torch.empty_like(leaving)
    dist.all_to_all_single(arriving, leaving, group=group)
    leaving, arriving = leaving.cpu(), arriving.cpu()
    sent, received = leaving.sum(1).tolist(), arriving.sum(1).tolist()

    # Rows arrive sorted by sender, and the experts want them sorted by expert.
    expert_of_row = (torch.arange(arriving.numel()) % arriving.shape[1]).repeat_interleave(
        arriving.flatten()
    )
    order = expert_of_row.argsort(stable=True).to(rows.device)
    arrived = exchange(rows, group, sent, received).index_select(0, order)
    with _local_parameters(experts):
        answers = forward(arrived, arriving.sum(0).tolist())
    return exchange(answers.index_select(0, order.argsort()), group, received, sent)


@contextmanager
def _local_parameters(experts: nn.Module) -> Iterator[None]:
    """Shows the module plain tensors, as though it had only this rank's experts."""
    tables = [(table, dict(table)) for table in map(parameter_table, experts.modules())]
    for table, held in tables:
        table.update({n: p.to_local() for n, p in held.items() if isinstance(p, DTensor)})
    try:
        yield
    finally:
        for table, held in tables:
            table.update(held)
