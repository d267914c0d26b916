"""Tensor parallel: a rank holds some columns of one matrix, and the matching rows of the next."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

from evenstep.engine.parallel.grid import Grid
from evenstep.engine.parallel.parts import Parts
from evenstep.engine.parallel.surgery import wrap_forward
from evenstep.seeding import derive_seed, seed_torch


def split_matrices(parts: Parts, grid: Grid) -> None:
    assert grid.mesh
    mesh = grid.mesh["tensor"]
    blocks = parts.blocks.values() if grid.parallel.sequence else ()
    on_sequence_parts = {module for block in blocks for module in block.modules()}

    def outside(layer: nn.Module) -> Placement:
        return Shard(1) if layer in on_sequence_parts else Replicate()

    def apply(layer: nn.Module, style: ParallelStyle) -> None:
        # Every rank has built the same weights, so none have to be sent.
        parallelize_module(layer, mesh, style, src_data_rank=None)

    shared = _SharedInput(mesh, outside)
    for layer in parts.columns.values():
        layer.register_forward_pre_hook(shared.enter)
        apply(layer, ColwiseParallel())
    for layer in parts.rows.values():
        layer.register_forward_pre_hook(shared.forget)
        apply(layer, RowwiseParallel(output_layouts=outside(layer)))
    for layer in parts.vocabulary.values():
        if isinstance(layer, nn.Embedding):
            apply(layer, RowwiseParallel(input_layouts=Replicate()))
        else:
            apply(layer, ColwiseParallel(use_local_output=False))

    for module in blocks or parts.attention.values():
        wrap_forward(module, _OwnRandomness(grid))


class _SharedInput:
    """Query, key and value read one tensor. Entering it once saves two collectives in three."""

    def __init__(self, mesh: DeviceMesh, placement_of: Callable[[nn.Module], Placement]) -> None:
        self._mesh, self._placement_of = mesh, placement_of
        self._last: tuple[Tensor, DTensor] | None = None

    def enter(self, layer: nn.Module, inputs: tuple[Tensor]) -> DTensor:
        if not self._last or self._last[0] is not inputs[0]:
            entered = DTensor.from_local(inputs[0], self._mesh, [self._placement_of(layer)])
            self._last = inputs[0], entered.redistribute(placements=[Replicate()])
        return self._last[1]

    def forget(self, *_: object) -> None:
        self._last = None


class _OwnRandomness:
    """Ranks draw the same dropout masks where they do the same work, and here they do not."""

    def __init__(self, grid: Grid) -> None:
        self._rank, self._device = grid.place.tensor, grid.world.device

    def __call__(self, forward: Callable[..., Any], /, *inputs: Any, **named: Any) -> Any:
        seed = derive_seed(int(torch.randint(2**31, (), device="cpu")), self._rank)
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            seed_torch(seed, self._device)
            return forward(*inputs, **named)
