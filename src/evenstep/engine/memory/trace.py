"""Takes a model's footprint from one forward and backward pass."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from evenstep.config.parallel import Parallel, Sharded
from evenstep.engine.fake import faking, make_fake
from evenstep.engine.memory.footprint import Footprint, Weight
from evenstep.engine.memory.recording import Recording
from evenstep.engine.parallel import initial
from evenstep.engine.parallel.activations import blocks_or_layers
from evenstep.engine.parallel.parts import Parts, find_parts, parameters_of
from evenstep.engine.precision import Numerics, call
from evenstep.protocols import MicroBatch, Task

FAKE_ROWS, REAL_ROWS = 7, 3
"""Odd batch sizes, so that no activation has the size of a weight and is taken for one."""


@dataclass(frozen=True)
class Tracer:
    sketch: Callable[[], nn.Module]
    """Builds the model on the meta device."""
    make_model: Callable[[], nn.Module]
    load: Callable[[int], MicroBatch]
    """Gives a batch of so many samples."""
    task: Task
    numerics: Numerics
    parallel: Parallel
    length: int | None
    for_gpu: bool

    def trace(self) -> tuple[nn.Module, Footprint]:
        """Without values if possible. A model that depends on them is run on a few samples."""
        if traced := self.trace_without_values():
            return traced
        model = self.make_model()
        initial.allocate(model)
        self.numerics.cast_model(model)
        return self._trace(model, self.load(REAL_ROWS))

    def trace_without_values(self) -> tuple[nn.Module, Footprint] | None:
        batch = self.load(FAKE_ROWS)
        with suppress(Exception):
            sketch = self.sketch()
            with faking():
                return self._trace(make_fake(sketch, self.numerics.weight_type), batch)
        return None

    def _trace(self, model: nn.Module, batch: MicroBatch) -> tuple[nn.Module, Footprint]:
        parts = find_parts(model, self.parallel)
        recording = Recording(
            model, blocks_or_layers(model, parts), parts, batch.size, self.task.takes_parts
        )
        dtype = self.numerics.autocast_type or self.numerics.weight_type
        with recording, _FlashAttention(dtype) if self.for_gpu else nullcontext():
            with self.numerics.autocast():
                output = call(model, self.numerics.place_input(batch.input))
            loss = self.task.loss(output, self.numerics.place_target(batch.target)).sum
            del output
            recording.end_forward()
            loss.backward()
        return model, Footprint(
            weights=self._weights(model, parts, recording),
            element_bytes=self.numerics.weight_type.itemsize,
            buffer_bytes=sum(buffer.nbytes for buffer in model.buffers()),
            segments=recording.summarise(),
            flops_per_sample=recording.flops / batch.size,
            parts=parts,
            limits=parts.limits(self.length),
        )

    def _weights(self, model: nn.Module, parts: Parts, recording: Recording) -> list[Weight]:
        from evenstep.engine.parallel import fsdp

        sharded = self.parallel if isinstance(self.parallel, Sharded) else Sharded(name="fsdp")
        units: dict[nn.Parameter, str] = {}
        narrow: set[nn.Parameter] = set()
        for name, unit in reversed(fsdp.find_units(model, parts, sharded).items()):
            units |= dict.fromkeys(unit.parameters(), name)
            if self.numerics.autocast_type and sharded.gather_narrow:
                narrow |= fsdp.autocast_weights(unit, parts.experts) or set()
        split = parameters_of(parts.columns | parts.rows | parts.vocabulary)
        experts = parameters_of(parts.experts)
        return [
            Weight(
                name,
                p.numel(),
                is_trained=p.requires_grad,
                segments=frozenset(recording.users[p] or [0]),
                is_split=p in split,
                is_expert=p in experts,
                is_gathered_narrow=p in narrow,
                unit=units.get(p),
            )
            for name, p in model.named_parameters()
        ]


class _FlashAttention(TorchFunctionMode):
    """With dropout, the CPU's attention keeps a matrix of length × length. A GPU's does not.

    Nor does it widen 16 bits, as the built-in GPT does on the CPU.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is scaled_dot_product_attention:
            args = (*(x.to(self._dtype) for x in args[:3]), *args[3:])
            args = (*args[:4], *[0.0] * (len(args) > 4), *args[5:])
            kwargs = {key: value for key, value in (kwargs or {}).items() if key != "dropout_p"}
        return func(*args, **(kwargs or {}))
