"""Tensor parallel: a rank holds some columns of one matrix, and the matching rows of the next."""

from collections.abc import Callable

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

from evenstep.errors import UsageError
from evenstep.parallel.collectives import Kind, mark, sources_of
from evenstep.parallel.dims import ParallelDims
from evenstep.parallel.plan import Modules, Parts


def shard_matrices(parts: Parts, dims: ParallelDims, on_use: Callable[[set[Tensor]], None]) -> None:
    """Shards the plan's column, row and vocabulary layers over the tensor group.

    `on_use` is told of whole parameters that work on split features, such as a query's norm.
    """
    assert dims.mesh
    mesh = dims.mesh["tensor"]
    blocks = set(parts.blocks.values() if dims.parallel.sequence else ())
    on_sequence_parts = {module for block in blocks for module in block.modules()}

    def outside(layer: nn.Module) -> Placement:
        return Shard(1) if layer in on_sequence_parts else Replicate()

    def apply(layer: nn.Module, style: ParallelStyle, gives: Kind) -> None:
        # Every rank has built the same weights, so none have to be sent.
        parallelize_module(layer, mesh, style, src_data_rank=None)
        layer.register_forward_hook(lambda _, __, output: mark(output, gives))

    shared = _SharedInput(mesh, outside)
    for layer in _each_once(parts.columns).values():
        layer.register_forward_pre_hook(shared.enter)
        apply(layer, ColwiseParallel(), gives="split")
    for name, layer in _each_once(parts.rows).items():
        layer.register_forward_pre_hook(shared.forget)
        if layer in on_sequence_parts:
            apply(layer, RowwiseParallel(output_layouts=Shard(1)), gives="split")
        else:
            _inspect_first_input(name, layer, on_use)
            apply(layer, RowwiseParallel(), gives="whole")
    for layer in _each_once(parts.vocabulary).values():
        if isinstance(layer, nn.Embedding):
            apply(layer, RowwiseParallel(input_layouts=Replicate()), gives="whole")
        else:
            apply(layer, ColwiseParallel(use_local_output=False), gives="whole")

    kind: Kind = "split" if blocks else "whole"
    for block in set(parts.blocks.values()):
        block.register_forward_pre_hook(lambda _, inputs: mark(next(iter(inputs), None), kind))


def _each_once(layers: Modules) -> Modules:
    return {name: layer for layer, name in {m: n for n, m in layers.items()}.items()}


def _inspect_first_input(name: str, row: nn.Module, on_use: Callable[[set[Tensor]], None]) -> None:
    """Checks, on a row layer's first use, that all of its input came through column layers."""

    def inspect(_layer: nn.Module, inputs: tuple[Tensor]) -> None:
        if not torch.is_grad_enabled():
            return
        handle.remove()
        kinds, leaves = sources_of(inputs[0])
        if "whole" in kinds:
            raise UsageError(
                f"parallel.plan: some of the input of {name} has not come through a column layer. "
                "List every linear layer that feeds it under columns, or take it out of rows."
            )
        on_use(leaves)

    handle = row.register_forward_pre_hook(inspect)


class _SharedInput:
    """Makes one DTensor of the input that query, key and value share, saving two collectives."""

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
