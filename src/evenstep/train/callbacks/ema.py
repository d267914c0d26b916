"""`Ema`: an exponential moving average of the weights, kept in the same shards as they are."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from evenstep.config import callbacks
from evenstep.engine.engine import Engine
from evenstep.errors import UsageError
from evenstep.parallel.dims import held_first, shard_of
from evenstep.parallel.surgery import bare_name
from evenstep.protocols import Shard, Stored
from evenstep.train.callbacks.base import InternalCallback

if TYPE_CHECKING:
    from evenstep.train.trainer import Trainer


class Ema(InternalCallback):
    """Averages the trained parameters. Buffers are the model's, as in torch's `AveragedModel`."""

    def __init__(self, settings: callbacks.Ema) -> None:
        self._decay = settings.decay
        self._averages: dict[Tensor, Shard] = {}
        self._named: dict[str, Shard] = {}
        """The same shards, under each of a tied parameter's names."""

    def begin(self, engine: Engine, stored: Mapping[str, Stored]) -> None:
        """Sets the average to what is `stored` of it, and otherwise to the model's weights."""
        if engine.world.anyone(engine.updater.has_evaluation_weights)[0]:
            raise UsageError(
                "callbacks.ema: this optimizer hands out an average of its own. Remove one of them."
            )
        self._engine, self._averages = engine, {}
        trained = {param.parameter for param in engine.param_shards.values()}
        for parameter in filter(trained.__contains__, engine.model.parameters()):
            shard = shard_of(parameter)
            wide = torch.promote_types(shard.values.dtype, torch.float32)
            self._averages[parameter] = replace(shard, values=shard.values.to(wide, copy=True))
        named = engine.model.named_parameters(remove_duplicate=False)
        self._named = {bare_name(n): self._averages[p] for n, p in named if p in self._averages}
        for name, shard in self._named.items():
            if name in stored:
                shard.values.copy_(stored[name][shard.region])

    def after_step(self, run: "Trainer") -> None:
        if averages := [shard.values for shard in self._averages.values()]:
            weights = [w.to(a.dtype) for w, a in zip(self._weights(), averages, strict=True)]
            torch._foreach_lerp_(averages, weights, 1 - self._decay)

    def shards(self) -> dict[str, Shard]:
        """Returns the shards that this rank is to save, copied to the CPU."""
        first = held_first(self._named, self._engine.world)
        return {
            name: replace(shard, values=shard.values.to("cpu", copy=True))
            for name, shard in self._named.items()
            if name in first
        }

    @contextmanager
    def in_shards(self) -> Iterator[None]:
        """Puts the average into the model's shards until the context ends, for the engine."""
        weights = self._weights()
        own = [values.to("cpu", copy=True) for values in weights]  # The device may be full.
        for values, average in zip(weights, self._averages.values(), strict=True):
            values.copy_(average.values)
        yield
        for values, earlier in zip(weights, own, strict=True):
            values.copy_(earlier)

    @contextmanager
    def in_view(self) -> Iterator[None]:
        """Gives the user's whole model the average until the context ends."""
        named = self._engine.view.model.named_parameters()
        averages = {p: self._whole(name) for n, p in named if (name := bare_name(n)) in self._named}
        own = {parameter: parameter.data for parameter in averages}
        try:
            for parameter, average in averages.items():
                parameter.data = average.to(parameter, copy=True)
            yield
        finally:
            for parameter, values in own.items():
                parameter.data = values

    def _whole(self, name: str) -> Tensor:
        shard, world = self._named[name], self._engine.world
        if not world.anyone(not shard.is_whole)[0]:
            return shard.values
        whole = shard.values.new_zeros(shard.shape, device=world.device)
        if held_first({name: shard}, world):
            whole[shard.region] = shard.values
        dist.all_reduce(whole)
        return whole

    def _weights(self) -> list[Tensor]:
        # Looked up each time, since a user's optimizer may give a parameter new `.data`.
        return [shard_of(parameter).values for parameter in self._averages]
