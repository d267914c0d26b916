"""All that the training loop knows of the model: step, evaluate, save and restore."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from evenstep.config.settings import Settings
from evenstep.engine.compiling import Compiler
from evenstep.engine.parameters import TrainedTensors, as_pieces, own_share
from evenstep.engine.passes import ForwardContext, MetricAccumulator, merged
from evenstep.engine.precision import Numerics
from evenstep.engine.statistics import Statistics
from evenstep.engine.step import PendingResult, Stepper
from evenstep.parallel.batch_norm import batch_norms
from evenstep.parallel.dims import ParallelDims, piece_of
from evenstep.parallel.parallelize import parallelize
from evenstep.parallel.plan import Parts
from evenstep.parallel.surgery import bare_name
from evenstep.protocols import MicroBatch, Region, Shard, Stored, Task, UpdaterFactory
from evenstep.seeding import derive_seed, preserving_randomness, seed_all


class Engine:
    """Every method is called on all ranks."""

    def __init__(
        self,
        model: nn.Module,
        parts: Parts,
        task: Task,
        updaters: UpdaterFactory,
        settings: Settings,
        grid: ParallelDims,
        compiler: Compiler,
        usual_weight: float,
    ) -> None:
        """`usual_weight` is a guess at a step's weight, and must be the same on any layout."""
        self._task, self._settings, self._usual_weight = task, settings, usual_weight
        self._grid, self.world, precision = grid, grid.world, settings.precision
        self.module = model
        self.shapes = {bare_name(name): t.shape for name, t in model.state_dict().items()}
        """Of the bare module's whole state."""
        self.parameter_count = sum(p.numel() for p in model.parameters())
        self.trained_count = sum(p.numel() for p in model.parameters() if p.requires_grad)
        parameters = model.named_parameters(remove_duplicate=False)
        self.trained_names = {bare_name(name) for name, p in parameters if p.requires_grad}

        self._numerics = Numerics(precision, self.world.device)
        self._compiler, self._compiled = compiler, compiler.apply(model, parts, grid)
        self._model = parallelize(model, parts, grid, self._numerics, settings.seed)
        has_masters = precision.has_masters
        self._trained = TrainedTensors(
            self._model.holdings, grid, updaters.needs_whole, has_masters
        )
        with preserving_randomness(self.world.device):  # So that a restart draws the same.
            self._updater = updaters.build(self._trained.tensors)
        (self._has_evaluation_weights,) = self.world.anyone(self._updater.has_evaluation_weights)
        self._has_own_weights = has_masters or self._has_evaluation_weights
        (has_norms,) = self.world.anyone(bool(self._training_norms()))
        self.has_stale_batch_norm = has_norms and self._has_evaluation_weights
        """Whether its running statistics are those of other weights than the evaluated ones."""
        self._stepper = Stepper(self._model.holdings, self._trained, self._updater, settings, grid)
        self._loss_scale = self._stepper.loss_scale
        self.runs_ahead = self._stepper.runs_ahead
        """Whether asking for a step's result before queueing the next would idle the device."""

    def train_step(
        self,
        micro_batches: Sequence[MicroBatch],
        step: int,
        lr: float,
        statistics: Statistics | None = None,
    ) -> PendingResult:
        """One update from the mean loss over all targets of the global batch."""
        self._seed("step", step)
        self._compiler.begin_step()
        # The step's true weight is known only after the last forward pass on every rank. Until
        # then a guess keeps the gradients at their final size, which matters in 16 bits.
        scale = (self._loss_scale.value if self._loss_scale else 1.0) / self._usual_weight
        work = ForwardContext(self._task, self._numerics, self._grid, training=True, scale=scale)
        with (
            statistics.watching(self._model.module, self._compiled) if statistics else nullcontext()
        ):
            self._model.train(micro_batches, work)
        unit = self._model.gradient_divisor / scale
        if statistics:
            (weight,) = self.world.add_up([work.tally.numbers().get("loss", [0.0])[-1]])
            statistics.add_step(micro_batches, self._model.holdings, unit / (weight or math.inf))
        return self._stepper.step(work.tally, unit, lr)

    def evaluate(self, batches: Iterable[MicroBatch]) -> dict[str, float]:
        """The task's metrics over the batches of all ranks, and their `count` of samples."""
        self._seed("evaluation")
        with self._evaluation_weights(), _eval_mode(self._model.module):
            tally = self._forward(batches)
        counts, shares = zip(*self.world.gather((tally.count, tally.numbers())), strict=True)
        means = {name: _mean(*total) for name, total in merged(shares).items()}
        metrics = self._task.summarize(means) if means else {}
        return metrics | {"count": sum(counts)}

    def calibrate(self, batches: Iterable[MicroBatch], statistics: Statistics) -> None:
        """In training mode, so that batch norm and observers take the data in."""
        self._seed("calibration")
        with statistics.watching(self._model.module):
            self._forward(batches)
        self._model.align_buffers()

    def recompute_batch_norm(self, batches: Iterable[MicroBatch]) -> None:
        """Sets the running statistics to their mean over these batches, at the evaluated weights.

        Training does not read them, so they need not be put back.
        """
        self._seed("batch norm")
        momenta = {norm: norm.momentum for norm in self._training_norms()}
        with self._evaluation_weights(), _eval_mode(self._model.module):
            for norm in momenta:
                norm.reset_running_stats()
                norm.training, norm.momentum = True, None
            self._forward(batches)
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        self._model.align_buffers()

    def _training_norms(self) -> list[_BatchNorm]:
        norms = batch_norms(self._model.module).values()
        return [norm for norm in norms if norm.training and norm.track_running_stats]

    @torch.no_grad()
    def _forward(self, batches: Iterable[MicroBatch]) -> MetricAccumulator:
        model, remaining = self._model, iter(batches)
        work = ForwardContext(self._task, self._numerics, self._grid, training=False)
        model.align_buffers()
        while some := list(itertools.islice(remaining, model.runner.evaluated_together)):
            model.evaluate(some, work)
        model.release()
        return work.tally

    def _seed(self, *position: int | str) -> None:
        """Tensor-parallel ranks share a seed, since they repeat some of each other's work."""
        rank = self.world.rank // self._grid.parallel.tensor
        seed_all(derive_seed(self._settings.seed, *position, rank), self.world.device)

    @contextmanager
    def _evaluation_weights(self) -> Iterator[None]:
        """Within, the model holds the weights to evaluate and to hand out."""
        if not self._has_evaluation_weights:
            yield
            return
        with self._updater.evaluation_weights():
            self._trained.copy_to_model()
            yield
        self._trained.copy_to_model()

    def weights_are_finite(self) -> bool:
        own = all(tensor.isfinite().all() for tensor in self._trained.tensors.values())
        return not self.world.anyone(not own)[0]

    def weights(self) -> dict[str, Shard]:
        """This rank's pieces of the bare module's state, copied to the CPU."""
        with self._evaluation_weights():
            return {
                name: replace(piece, values=piece.values.to("cpu", copy=True))
                for name, piece in self._model.state().items()
            }

    def regions(self) -> dict[str, Region]:
        """The part of each parameter that this rank holds."""
        parameters = self._model.module.named_parameters()
        return {bare_name(name): piece_of(parameter).region for name, parameter in parameters}

    def optimizer_state(self) -> dict[str, Any]:
        """This rank's part of all that training needs besides `weights`."""
        trained = self._trained
        own_weights = sorted(trained.saved_here) if self._has_own_weights else []
        return {
            "updater": as_pieces(self._updater.state(), trained),
            "weights": {name: trained.pieces[name] for name in own_weights},
            "loss_scale": asdict(self._loss_scale.state) if self._loss_scale else None,
        }

    def load_weights(self, weights: Mapping[str, Stored]) -> None:
        self._model.load_state(weights)
        self._trained.copy_from_model()

    def start_from(self, weights: Mapping[str, Stored]) -> None:
        """Takes other initial weights. An optimizer such as Lookahead has copied the first."""
        self.load_weights(weights)
        self._updater.restart()

    def end_with(self, weights: Mapping[str, Stored]) -> None:
        """Takes weights that are evaluated as they are. Training cannot go on afterwards."""
        self._model.load_state(weights)
        self._has_evaluation_weights = self.has_stale_batch_norm = False

    def load_optimizer_state(self, saved: dict[str, Any], with_weights: bool) -> None:
        pieces = self._trained.pieces
        self._updater.load_state(own_share(saved["updater"], pieces))
        if self._loss_scale and saved["loss_scale"]:
            self._loss_scale.load(saved["loss_scale"])
        if with_weights:
            for name in saved["weights"].keys() & pieces.keys():
                pieces[name].values.detach().copy_(saved["weights"][name][pieces[name].region])
            self._trained.copy_to_model()


def _mean(*numbers: float) -> float | list[float]:
    *sums, weight = numbers
    means = [total / weight if weight else math.nan for total in sums]
    return means[0] if len(means) == 1 else means


@contextmanager
def _eval_mode(model: nn.Module) -> Iterator[None]:
    """Puts each module back as it was, since a model may keep some in eval mode on purpose."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    yield
    model.train()
    for module, was_training in modes:
        module.training = was_training
