"""Which rank holds which piece of a tensor."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from evenstep.engine.parallel.dtensors import is_dtensor
from evenstep.engine.parallel.grid import Group
from evenstep.engine.world import World
from evenstep.protocols import Piece


@dataclass(frozen=True)
class Holding:
    """This rank's share in a trained parameter."""

    parameter: nn.Parameter
    piece: Piece
    is_first: bool
    """Among all ranks with this piece. The first one counts it towards the gradient norm."""
    is_first_in_stage: bool
    copies: Group
    """The data-parallel ranks that compute with it."""


def piece_of(tensor: Tensor) -> Piece:
    """Its values share their memory with `tensor`."""
    if not is_dtensor(tensor):
        return Piece.whole(tensor.detach())
    mesh, start, sizes = tensor.device_mesh, [0] * tensor.ndim, list(tensor.shape)
    # From the last dimension of the mesh, since FSDP shards what the other layouts have left.
    for axis in reversed(range(mesh.ndim)):
        if (dim := getattr(tensor.placements[axis], "dim", None)) is not None:
            chunk = -(-sizes[dim] // mesh.size(axis))
            skipped = min(chunk * mesh.get_local_rank(axis), sizes[dim])
            start[dim], sizes[dim] = start[dim] + skipped, min(chunk, sizes[dim] - skipped)
    with torch.no_grad():
        values = tensor.to_local().detach()
    return Piece(values.view(sizes), tuple(start), tuple(tensor.shape))


def held_first(pieces: Mapping[str, Piece], world: World, from_rank: int = 0) -> set[str]:
    """The names of the pieces that no lower rank has too."""
    own = {(name, piece.start, tuple(piece.values.shape)) for name, piece in pieces.items()}
    lower = world.gather(own)[from_rank : world.rank]
    return {name for name, *_ in own.difference(*lower)}
