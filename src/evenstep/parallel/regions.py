"""Tells which part of a whole tensor a rank holds, at any moment of a forward pass."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from evenstep.parallel.dims import ParallelDims
from evenstep.parallel.plan import Parts
from evenstep.torch_private import tree_leaves


class Regions:
    """Follows a pass through the regions where the layout splits positions, heads or features."""

    def __init__(self, parts: Parts, dims: ParallelDims) -> None:
        self._parts, self._dims = parts, dims
        self._in_block = self._attends = self._is_whole = False
        self._length: int | None = None
        """This rank's positions, where it has only some."""
        self._columns: torch.Size | None = None
        """The shape of a column layer's output, until a row layer is reached."""

    @contextmanager
    def following(self) -> Iterator[None]:
        """Returns a context for one forward pass."""
        parts, dims = self._parts, self._dims
        self._length = self._columns = None
        with ExitStack() as hooks:
            for modules, flag in (
                (parts.attention, "_attends"),
                (parts.whole_sequence, "_is_whole"),
            ):
                for module in modules.values():
                    on, off = (partial(self._set, flag, value) for value in (True, False))
                    hooks.enter_context(module.register_forward_pre_hook(on))
                    hooks.enter_context(module.register_forward_hook(off))
            for block in parts.blocks.values() if dims.sequence else ():
                hooks.enter_context(block.register_forward_pre_hook(self._enter_block))
                hooks.enter_context(block.register_forward_hook(self._leave_block))
            for layer in parts.columns.values() if dims.tensor else ():
                hooks.enter_context(layer.register_forward_hook(self._leave_column))
            for layer in parts.rows.values():
                forget = partial(self._set, "_columns", None)
                hooks.enter_context(layer.register_forward_pre_hook(forget))
            yield

    def shards(self, shape: Sequence[int], samples: int | None) -> dict[int, int] | None:
        """Returns the number of this rank's shard in each split dimension, or None if in doubt.

        `samples` is the dimension that holds the samples.
        """
        parallel, place = self._dims.parallel, self._dims.place
        others = [dim for dim in range(len(shape)) if dim != samples]
        if math.prod(shape[dim] for dim in others) == 1:
            return {}
        has_heads = len(shape) == 4 and samples == 0
        if self._attends and self._dims.context:
            return {1: place.tensor * parallel.context + place.context} if has_heads else None
        shards, length, number = {}, self._length, place.context
        if self._columns is None:
            if parallel.sequence and self._in_block:
                number = place.context * parallel.tensor + place.tensor
        else:
            length = length and self._columns[1]
            if shape[-1] == self._columns[-1] and (not has_heads or len(self._columns) == 4):
                shards[len(shape) - 1] = place.tensor
            elif has_heads and shape[2] in self._columns[:-1]:
                shards[1] = place.tensor
            else:
                return None
        if length and not self._is_whole:
            positions = (dim for dim in others if shape[dim] == length and dim not in shards)
            if (dim := next(positions, None)) is not None:
                shards[dim] = number
        return shards

    def _set(self, name: str, value: object, *_: object) -> None:
        setattr(self, name, value)

    def _enter_block(self, _block: object, inputs: tuple[Any, ...]) -> None:
        self._in_block, self._length = True, inputs[0].shape[1]

    def _leave_block(self, _block: object, _inputs: object, output: Any) -> None:
        stays_split = self._dims.context and self._dims.splits_targets
        self._in_block = False
        self._length = tree_leaves(output)[0].shape[1] if stays_split else None

    def _leave_column(self, _layer: object, _inputs: object, output: torch.Tensor) -> None:
        self._columns = output.shape
