"""Pipeline parallel: runs micro-batches through the model's stages, on torch's schedules.

Every stage loads the batch itself, and the last one takes the loss. So only hidden states travel,
and inputs, targets and outputs can be of any kind.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining

from evenstep.engine.passes import ForwardContext
from evenstep.errors import UsageError
from evenstep.parallel.dims import ParallelDims
from evenstep.parallel.plan import Modules
from evenstep.protocols import MicroBatch, call
from evenstep.structures import map_tensors
from evenstep.torch_private import tree_leaves


class Stage(nn.Module):
    """The consecutive layers of one pipeline stage. The last stage returns the loss."""

    def __init__(self, layers: Modules, number: int, count: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers.values())
        self.number, self.is_last = number, number == count - 1

    def load(self, batches: Iterator[MicroBatch], ctx: ForwardContext, rows: int) -> None:
        """Sets a step's micro-batches, which every schedule runs forward in this order."""
        self._batches, self._ctx, self._rows = batches, ctx, rows

    def forward(self, *hidden: Tensor) -> Any:
        batch = self._ctx.place(next(self._batches))
        layers = partial(self._run_layers, batch, hidden)
        output = self._ctx.run(batch, layers, self.is_last, self._rows)
        # torch sends a gradient back for every output, even from a stage that is all frozen.
        return map_tensors(output, _with_gradient) if self._ctx.training else output

    def _run_layers(self, batch: MicroBatch, hidden: tuple[Tensor, ...]) -> Any:
        layers = iter(self.layers)
        # Copies, since a layer may work in place, and these are leaves of the stage's graph.
        x: Any = hidden[0].clone() if len(hidden) == 1 else map_tensors(hidden, Tensor.clone)
        if self.number == 0:
            x = call(next(layers), _padded(batch.input, self._rows))
        for layer in layers:
            x = layer(*x) if isinstance(x, tuple) else layer(x)
        if not self.is_last:
            return map_tensors(x, Tensor.contiguous)
        rows = _rows_of(batch.input)
        return x if rows == self._rows else map_tensors(x, lambda t: t[:rows] if t.ndim else t)


class Pipeline:
    """Runs micro-batches through this rank's stages.

    torch fixes their number and shape, so short ones are padded and missing ones are dummy batches.
    """

    def __init__(self, stages: list[Stage], dims: ParallelDims) -> None:
        self._stages, self._dims = stages, dims
        self.evaluated_together = 2 * dims.parallel.pipeline
        self._schedules: dict[bool, Any] = {}
        self._shapes: dict[bool, list[list[int]]] = {}

    def needs_warm_up(self, training: bool) -> bool:
        """Returns True: a schedule's first use makes an extra forward pass, to find the shapes."""
        return True

    def warm_up(self, dummy: MicroBatch, ctx: ForwardContext) -> None:
        self._schedules[ctx.training] = self._make_schedule(ctx.training)
        self._shapes[ctx.training] = _sample_shapes(dummy)
        self.run([dummy], ctx)

    def run(self, batches: Sequence[MicroBatch], ctx: ForwardContext) -> None:
        layout, expected = self._dims.layout, self._shapes[ctx.training]
        if odd := next((s for s in map(_sample_shapes, batches) if s != expected), None):
            raise UsageError(
                f"parallel.pipeline needs samples of one shape, and this data has {expected} and "
                f"{odd}. Pad them to one length, or use another layout."
            )
        rows = layout.micro_batch if ctx.training else layout.eval_micro_batch
        for stage in self._stages:
            dummies = itertools.repeat(batches[0]._replace(size=0))
            stage.load(itertools.chain(batches, dummies), ctx, rows)
        # torch counts the micro-batches by splitting an input and a target.
        placeholders = torch.zeros(self._count(ctx.training), device=self._dims.world.device)
        inputs = [placeholders] if self._stages[0].number == 0 else []
        target = placeholders if self._stages[-1].is_last and ctx.training else None
        self._schedules[ctx.training].step(*inputs, target=target, return_outputs=False)

    def run_in_turn(self, batch: MicroBatch, ctx: ForwardContext) -> None:
        """Runs a forward pass of any size, without a schedule. Each stage waits for the last."""
        dims, own = self._dims, {stage.number: stage for stage in self._stages}
        _sample_shapes(batch)
        handed: list[Any] = [[]]
        for number in range(dims.parallel.stages):
            if stage := own.get(number):
                stage.load(iter([batch]), ctx, batch.size)
                output = stage(*(x.to(dims.world.device) for x in handed[0]))
                handed = [[x.cpu() for x in tree_leaves(output)]]
            sender = number % dims.parallel.pipeline
            dist.broadcast_object_list(handed, group=dims.pipeline, group_src=sender)

    def _count(self, training: bool) -> int:
        return self._dims.layout.accumulation if training else self.evaluated_together

    def _make_schedule(self, training: bool) -> Any:
        dims, parallel, count = self._dims, self._dims.parallel, self._count(training)
        stages = [
            pipelining.PipelineStage(
                stage, stage.number, parallel.stages, dims.world.device, group=dims.pipeline
            )
            for stage in self._stages
        ]
        # The losses are sums, which torch would otherwise divide by the number of micro-batches.
        options: Any = {"loss_fn": _already_taken if training else None, "scale_grads": False}
        if parallel.schedule == "interleaved":
            return pipelining.ScheduleInterleaved1F1B(list(stages), count, **options)
        # With fewer micro-batches than stages, or no backward pass, the two are the same.
        if parallel.schedule == "1f1b" and training and count >= parallel.pipeline:
            return pipelining.Schedule1F1B(stages[0], count, **options)
        return pipelining.ScheduleGPipe(stages[0], count, **options)


def _already_taken(loss: Tensor, _placeholder: Tensor) -> Tensor:
    return loss


def _with_gradient(x: Tensor) -> Tensor:
    return x if x.requires_grad or not x.is_floating_point() else x.detach().requires_grad_()


def _tensors_in(inputs: Any) -> list[Tensor]:
    leaves = tree_leaves(dict(inputs) if isinstance(inputs, Mapping) else inputs)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim]


def _rows_of(inputs: Any) -> int:
    return len(_tensors_in(inputs)[0])


def _sample_shapes(batch: MicroBatch) -> list[list[int]]:
    tensors = _tensors_in(batch.input)
    if len({len(tensor) for tensor in tensors}) != 1:
        raise UsageError(
            "parallel.pipeline needs inputs that are tensors with one row for each sample. "
            "Use another layout."
        )
    return [list(tensor.shape[1:]) for tensor in tensors]


def _padded(inputs: Any, rows: int) -> Any:
    def repeated(x: Tensor) -> Tensor:
        return x[torch.arange(rows, device=x.device) % len(x)] if x.ndim else x

    return inputs if _rows_of(inputs) == rows else map_tensors(inputs, repeated)
