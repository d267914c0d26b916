"""The process groups and meshes of a layout, and which shard of a tensor each rank holds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from evenstep.config.layout import Layout
from evenstep.parallel.world import World
from evenstep.protocols import Shard
from evenstep.torch_private import set_timeout

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


Group = ProcessGroup | None
"""A process group, or None for this rank alone."""


class ParallelDims:
    """This rank's process groups and device meshes, one for each parallel dimension.

    Making a group takes every rank, so all of them are made here, in one order.
    """

    def __init__(self, layout: Layout, world: World, splits_targets: bool) -> None:
        self.splits_targets = splits_targets
        """Whether each context-parallel rank takes the loss of its own positions only."""
        self.layout, self.world, self.place = layout, world, layout.place(world.rank)
        self.parallel = parallel = layout.parallel
        keeps_less = parallel.offload_activations or parallel.recompute != "none"
        self.saves_memory = layout.uses_fsdp or keeps_less
        self._timeout = timedelta(seconds=float(parallel.timeout.amount))
        self._groups: dict[str, Group] = {}
        stages, tensor = parallel.pipeline, parallel.tensor
        ranks = torch.arange(world.size).view(stages, layout.copies, tensor)

        self.tensor = self._along(ranks, 2)
        self.context = self._along(ranks.view(stages, -1, parallel.context, tensor), 2)
        self.copies = self._along(ranks, 1)
        """The ranks that compute with the same weights."""
        self.stage = self._along(ranks, 1, 2)
        self.pipeline = self._along(ranks, 0)
        self.ends = self._along(ranks[sorted({0, stages - 1})], 0)
        """The first and the last stage, which may share weights."""
        by_expert = ranks.view(stages, -1, parallel.expert, tensor)
        self.expert, self.expert_copies = self._along(by_expert, 2), self._along(by_expert, 1)

        self.mesh = self.expert_mesh = None
        if layout.uses_fsdp or tensor > 1:
            sizes = {"shard": layout.shard_size, "tensor": tensor}
            self.mesh = self._mesh(ranks, sizes)
        if parallel.expert > 1:
            sizes = {"shard": layout.expert_shard_size, "expert": parallel.expert, "tensor": tensor}
            self.expert_mesh = self._mesh(ranks, sizes)

    @property
    def sequence(self) -> list[ProcessGroup]:
        """The groups that split the sequence in the blocks, the outer one first."""
        groups = [self.context, self.tensor if self.parallel.sequence else None]
        return [group for group in groups if group]

    def _along(self, ranks: Tensor, *axes: int) -> Group:
        """Returns this rank's group among those that run along `axes` of `ranks`."""
        size = math.prod(ranks.shape[axis] for axis in axes)
        if size == 1:
            return None
        if size == self.world.size:
            return dist.group.WORLD
        rows = ranks.movedim(axes, tuple(range(-len(axes), 0))).reshape(-1, size).tolist()
        if (key := repr(rows)) not in self._groups:
            self._groups[key] = dist.new_subgroups_by_enumeration(rows, self._timeout)[0]
        return self._groups[key]

    def _mesh(self, ranks: Tensor, sizes: dict[str, int]) -> DeviceMesh:
        shaped = ranks.view(len(ranks), -1, *sizes.values())
        names = ("pipeline", "replicate", *sizes)
        mesh = DeviceMesh(self.world.device.type, shaped, mesh_dim_names=names)
        for group in mesh.get_all_groups():  # A mesh does not inherit the time-out.
            set_timeout(self._timeout, group)
        return mesh


@dataclass(frozen=True)
class ParamShard:
    """This rank's shard of a trained parameter, and how other ranks share it."""

    parameter: nn.Parameter
    shard: Shard
    is_first: bool
    """Whether no lower rank has this shard. The first one counts it towards the gradient norm."""
    is_first_in_stage: bool
    copies: Group
    """The data-parallel ranks that compute with it."""


def is_dtensor(value: object) -> TypeGuard["DTensor"]:
    """Whether it is a DTensor, told without the import, which takes half as long as torch's."""
    return type(value).__name__ == "DTensor"


def shard_of(tensor: Tensor) -> Shard:
    """Returns this rank's shard of `tensor`, which shares its memory."""
    if not is_dtensor(tensor):
        return Shard.whole(tensor.detach())
    mesh, start, sizes = tensor.device_mesh, [0] * tensor.ndim, list(tensor.shape)
    # From the last dimension of the mesh, since FSDP shards what the other layouts have left.
    for axis in reversed(range(mesh.ndim)):
        if (dim := getattr(tensor.placements[axis], "dim", None)) is not None:
            chunk = -(-sizes[dim] // mesh.size(axis))
            skipped = min(chunk * mesh.get_local_rank(axis), sizes[dim])
            start[dim], sizes[dim] = start[dim] + skipped, min(chunk, sizes[dim] - skipped)
    with torch.no_grad():
        values = tensor.to_local().detach()
    return Shard(values.view(sizes), tuple(start), tuple(tensor.shape))


def whole_of(tensor: Any, device: torch.device) -> Tensor:
    """Returns a plain tensor, gathered on `device` from all ranks if it is sharded."""
    moved: Any = tensor.detach().to(device)
    whole: Tensor = moved.full_tensor() if is_dtensor(tensor) else tensor
    return whole


def held_first(shards: Mapping[str, Shard], world: World, from_rank: int = 0) -> set[str]:
    """Returns the names of the shards that no lower rank has too."""
    own = {(name, shard.start, tuple(shard.values.shape)) for name, shard in shards.items()}
    lower = world.gather(own)[from_rank : world.rank]
    return {name for name, *_ in own.difference(*lower)}
