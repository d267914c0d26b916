"""The tensors that this rank's optimizer updates, and their state in a form for any layout."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map

from evenstep.parallel.collectives import local_gradient
from evenstep.parallel.dims import Group, ParallelDims, ParamShard, held_first, is_dtensor
from evenstep.parallel.surgery import bare_name
from evenstep.protocols import Shard, Stored

# The tensors that this rank's optimizer updates, and their way back into the model.
#
# Mostly that is the rank's own piece of a parameter. But 16-bit weights have an fp32 master; under
# ZeRO one of the ranks with the same piece updates it for all; and where an update needs a whole
# matrix that is sharded, one rank keeps it whole.


@dataclass
class _Entry:
    held: ParamShard
    is_assembled: bool
    group: Group
    """The ranks for which one of them, the `owner`, makes the update."""
    owner: int
    updated: Shard | None = None
    """None on the other ranks of the group."""
    is_copy: bool = False

    @property
    def is_updated_in_place(self) -> bool:
        return not self.group and bool(self.updated and self.updated.values is self.held.parameter)


class TrainedTensors:
    def __init__(
        self,
        holdings: Mapping[str, ParamShard],
        grid: ParallelDims,
        needed_whole: Collection[str],
        has_masters: bool,
    ) -> None:
        self._entries = dict(_assign(holdings, grid, needed_whole))
        for entry in self._entries.values():
            _allocate(entry, has_masters)
        self.pieces = {name: e.updated for name, e in self._entries.items() if e.updated}
        self.tensors = {name: piece.values for name, piece in self.pieces.items()}
        self.saved_here = held_first(self.pieces, grid.world)
        self._detached = [e for e in self._entries.values() if not e.is_updated_in_place]
        self._with_gradients = {*self.tensors.values(), *(h.parameter for h in holdings.values())}
        self.copy_from_model()

    def take_gradients(self) -> None:
        for entry in self._detached:
            parameter, updated = entry.held.parameter, entry.updated
            if updated and updated.values is parameter:
                continue
            gradient, parameter.grad = local_gradient(parameter), None
            if gradient is not None and entry.is_assembled:
                gradient = _assemble(entry, gradient)
            if updated and gradient is not None:
                updated.values.grad = gradient.to(updated.values.dtype)

    def drop_gradients(self) -> None:
        for tensor in self._with_gradients:
            tensor.grad = None

    def copy_to_model(self) -> None:
        if self._detached:
            self._copy_detached()

    @torch.no_grad()
    def _copy_detached(self) -> None:
        under_way = []
        for entry in self._detached:
            piece, updated = entry.held.piece, entry.updated
            if entry.is_assembled:
                whole = piece.values.new_empty(piece.shape)
                if updated:
                    whole.copy_(updated.values)
                dist.broadcast(whole, group=entry.group, group_src=entry.owner)
                piece.values.copy_(whole[piece.region])
                continue
            if updated and entry.is_copy:
                piece.values.copy_(updated.values)
            if entry.group:
                shared = piece.values.contiguous()
                sent = dist.broadcast(shared, None, entry.group, True, group_src=entry.owner)
                under_way.append((sent, shared, piece.values))
        for sent, shared, values in under_way:
            sent.wait()
            if shared is not values:
                values.copy_(shared)

    @torch.no_grad()
    def copy_from_model(self) -> None:
        for entry in self._entries.values():
            values = entry.held.piece.values
            if entry.is_assembled:
                values = _assemble(entry, values)
            if entry.updated and entry.is_copy:
                entry.updated.values.copy_(values)


def _assign(
    holdings: Mapping[str, ParamShard], grid: ParallelDims, needed_whole: Collection[str]
) -> Iterator[tuple[str, _Entry]]:
    """The largest first, each to the rank that has the least so far."""
    loads, entries = Counter[tuple[Group, int]](), {}
    for name, held in sorted(holdings.items(), key=lambda item: -item[1].parameter.numel()):
        is_assembled = bool(grid.stage) and name in needed_whole
        is_assembled = is_assembled and is_dtensor(held.parameter)
        group = (
            grid.stage if is_assembled else held.copies if grid.parallel.name == "zero" else None
        )
        owner = min(range(group.size() if group else 1), key=lambda rank: loads[group, rank])
        loads[group, owner] += held.parameter.numel()
        entries[name] = _Entry(held, is_assembled, group, owner)
    return ((name, entries[name]) for name in holdings)


def _allocate(entry: _Entry, has_masters: bool) -> None:
    parameter, piece = entry.held.parameter, entry.held.piece
    if entry.group and entry.group.rank() != entry.owner:
        return
    dtype = torch.float32 if has_masters else parameter.dtype
    entry.is_copy = has_masters or entry.is_assembled
    if entry.is_assembled:
        entry.updated = Shard.whole(piece.values.new_empty(piece.shape, dtype=dtype))
    elif not is_dtensor(parameter) and not has_masters:
        entry.updated = replace(piece, values=parameter)
    elif piece.values.numel():
        entry.updated = replace(piece, values=piece.values.detach().to(dtype))
    if entry.updated:
        entry.updated.values.requires_grad_()


def _assemble(entry: _Entry, values: Tensor) -> Tensor:
    """The whole tensor on the owner, from each rank's `values`."""
    piece = entry.held.piece
    whole = values.new_zeros(piece.shape)
    if entry.held.is_first_in_stage:
        whole[piece.region] = values
    dist.reduce(whole, group=entry.group, group_dst=entry.owner)
    return whole


# Optimizer state as pieces of whole tensors, so that any layout can load what another saved.


def as_pieces(state: dict[str, Any], trained: TrainedTensors) -> dict[str, Any]:
    """An updater's state, less what another rank saves."""
    parameters = {
        name: _like(trained.pieces[name], own) if name in trained.pieces else own
        for name, own in state["parameters"].items()
        if name in trained.saved_here or name not in trained.pieces
    }
    return state | {"parameters": parameters}


def own_share(state: dict[str, Any], pieces: Mapping[str, Shard]) -> dict[str, Any]:
    """Reads from a saved state what this rank's updater needs."""
    parameters = {
        name: _read(saved, pieces.get(name))
        for name, saved in state["parameters"].items()
        if name in pieces or name not in state["dtypes"]
    }
    others = {key: _read(value, None) for key, value in state.items() if key != "parameters"}
    return others | {"parameters": parameters}


def without(saved: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """An engine's saved optimizer state, less all that belongs to these weights."""

    def others(by_name: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in by_name.items() if bare_name(name) not in names}

    updater = saved["updater"] | {"parameters": others(saved["updater"]["parameters"])}
    return saved | {"updater": updater, "weights": others(saved["weights"])}


def _like(piece: Shard, tree: Any) -> Any:
    def place(leaf: Any) -> Any:
        is_elementwise = isinstance(leaf, Tensor) and leaf.shape == piece.values.shape
        return replace(piece, values=leaf) if is_elementwise else leaf

    return tree_map(place, tree)


def _read(tree: Any, piece: Shard | None) -> Any:
    def read(leaf: Any) -> Any:
        if not isinstance(leaf, Stored):
            return leaf
        return leaf[piece.region if piece and tuple(leaf.shape) == piece.shape else ()]

    return tree_map(read, tree)
