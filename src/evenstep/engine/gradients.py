"""`Gradients`: from the scaled sums that backward passes leave to the gradient of the mean loss."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from evenstep.engine.backward import Backward, RankBatch, Summed
from evenstep.engine.hessian import along
from evenstep.engine.losses import MetricAccumulator, merged
from evenstep.engine.parameters import gradient_norm, scale_gradients
from evenstep.engine.passes import AUX_LOSS, ForwardContext
from evenstep.engine.precision import LossScale
from evenstep.engine.snapshot import Snapshot
from evenstep.parallel.model import ParallelModel


class _Call(NamedTuple):
    """The arguments of a backward, with which it can be replayed."""

    batch: RankBatch
    context: ForwardContext
    only: Collection[str] | None


class Gradients:
    """Computes the gradients between two updates.

    A step's true weight is known only after the last forward pass on every rank, so the passes go
    by a guess. The default step leaves the correction to the update, which has to scale anyway.
    For a user's code to see the true gradient, it is *settled* first.
    """

    def __init__(
        self,
        model: ParallelModel,
        backward: Backward,
        loss_scale: LossScale | None,
        norm_type: float,
    ) -> None:
        self._model, self._backward, self._world = model, backward, model.dims.world
        self._loss_scale, self.norm_type = loss_scale, norm_type
        self._parameters = {name: shard.parameter for name, shard in model.param_shards.items()}
        self._normed = [shard.parameter for shard in model.param_shards.values() if shard.is_first]
        self._calls: list[_Call] = []
        self._unsettled: Summed | None = None
        self._reported: tuple[float, dict[str, float]] | None = None

    @property
    def reported(self) -> tuple[float, dict[str, float]]:
        """The step's first loss or one that is not finite, and what the model has logged."""
        return self._reported or (0.0, {})

    def begin_step(self) -> None:
        self._calls, self._reported = [], None

    def forget_calls(self) -> None:
        self._calls = []

    def compute(self, batch: RankBatch, context: ForwardContext) -> None:
        """Leaves gradients that are not settled yet."""
        self._calls.append(call := _Call(batch, context, None))
        self._unsettled = self._run(call)

    def take_unsettled(self) -> Summed | None:
        summed, self._unsettled = self._unsettled, None
        return summed

    def settle(self) -> None:
        if summed := self.take_unsettled():
            self._report(*self._settle(summed))

    def add(self, batch: RankBatch, context: ForwardContext, only: Collection[str] | None) -> float:
        """Adds a settled gradient to those that are there, and returns its loss."""
        self._calls.append(call := _Call(batch, context, only))
        loss, extras = self._add(call)
        self._report(loss, extras)
        return loss

    def replay(self, vector: Mapping[str, Tensor] | None = None) -> float:
        """Adds the gradients since the last update again, and returns the sum of their losses.

        The passes draw the same random numbers, and change no buffer. Given a `vector`, they leave
        the Hessian times that.
        """
        on_loss = None if vector is None else partial(along, vector, self._model.module)
        # Flash attention has no second derivative.
        with (
            Snapshot(self._model.module),
            sdpa_kernel(SDPBackend.MATH) if vector else nullcontext(),
        ):
            calls = [c._replace(context=replace(c.context, on_loss=on_loss)) for c in self._calls]
            return sum(self._add(call)[0] for call in calls)

    def to_mean(self) -> float:
        if not (summed := self._unsettled):
            return 1.0
        (weight,) = self._world.add_up([summed.accumulator.numbers().get("loss", [0.0])[-1]])
        return summed.to_sum / (weight or math.inf)

    def own_norm(self) -> Tensor | float:
        """Returns the norm of the shards that this rank is the first to hold."""
        return gradient_norm(self._normed, self.norm_type)

    def norm(self) -> float:
        own = [0.0] * self._world.size
        own[self._world.rank] = float(self.own_norm())
        return joint_norm(self._world.add_up(own), self.norm_type)

    def extras(self, accumulator: MetricAccumulator, weight: float) -> dict[str, float]:
        """Returns the means of what the model has added besides its output, over all ranks."""
        sums = merged(self._world.gather(accumulator.numbers()))
        if AUX_LOSS in sums:
            sums[AUX_LOSS][-1] = weight
        return {name: total / over if over else 0.0 for name, (total, over) in sums.items()}

    def _report(self, loss: float, extras: dict[str, float]) -> None:
        if not self._reported or not math.isfinite(loss):
            self._reported = loss, extras

    def _run(self, call: _Call) -> Summed:
        # The guess keeps the gradients at their final size, which matters in 16 bits.
        scale = (self._loss_scale.value if self._loss_scale else 1.0) / self._backward.usual_weight
        call.context.scale, call.context.accumulator = scale, MetricAccumulator()
        return self._backward.run(call.batch, call.context)

    def _add(self, call: _Call) -> tuple[float, dict[str, float]]:
        earlier = {p: p.grad for p in self._parameters.values() if p.grad is not None}
        before = Snapshot(self._model.module) if self._loss_scale else None
        while True:
            self._model.drop_gradients()
            with self._training_only(call.only):
                summed = self._run(call)
            loss, extras = self._settle(summed)
            # A user's step would compute with an overflow before the update could skip it.
            overflows = before and math.isfinite(loss) and not math.isfinite(self.norm())
            if not (before and self._loss_scale and overflows and self._loss_scale.lower()):
                break
            before.restore()
        for parameter, gradient in earlier.items():
            parameter.grad = gradient if parameter.grad is None else gradient + parameter.grad
        return loss, extras

    def _settle(self, summed: Summed) -> tuple[float, dict[str, float]]:
        accumulator, to_sum = summed
        own = [*(accumulator.totals.pop("loss", None) or (0.0, 0.0)), len(accumulator.totals)]
        loss, weight, has_extras = self._world.add_up([float(number) for number in own])
        if not weight:
            self._model.drop_gradients()
            return 0.0, {}
        for parameter in self._parameters.values() if self._model.dims.layout.uses_ddp else ():
            if parameter.grad is not None:  # It is a view of a bucket that DDP will use again.
                parameter.grad = parameter.grad.clone()
        with torch.no_grad():
            scale_gradients(self._parameters.values(), to_sum / weight)
        return loss / weight, self.extras(accumulator, weight) if has_extras else {}

    @contextmanager
    def _training_only(self, names: Collection[str] | None) -> Iterator[None]:
        """Spares the other parameters' gradients where the layout allows, and else drops them."""
        others = [p for n, p in self._parameters.items() if names is not None and n not in names]
        can_spare = self._model.dims.parallel.unused_parameters or self._world.size == 1
        spared = [p for p in others if p.requires_grad and can_spare]
        for parameter in spared:
            parameter.requires_grad_(False)
        yield
        for parameter in spared:
            parameter.requires_grad_(True)
        for parameter in others:
            parameter.grad = None


def joint_norm(norms: Sequence[float], order: float) -> float:
    if len(norms) == 1:
        return norms[0]
    return float(torch.linalg.vector_norm(torch.tensor(norms, dtype=torch.float64), order))
