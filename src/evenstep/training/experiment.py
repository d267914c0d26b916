"""An experiment with its data loaded: enough to plan it, name it and build its engine."""

import math
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import torch
from torch import nn

from evenstep.checkpoint.origin import Origin
from evenstep.checkpoint.tensors import misfits
from evenstep.config.cautions import cautions
from evenstep.config.fields import Target
from evenstep.config.identity import Fingerprints, run_id
from evenstep.config.layout import Layout
from evenstep.config.parallel import Replicated, ShardingPlan
from evenstep.config.plan import Plan
from evenstep.config.settings import Settings
from evenstep.config.user_code import Snapshot, targets_of
from evenstep.data.loading import Loader, Restartable, StepBatch
from evenstep.data.order import global_batches
from evenstep.data.splits import Data
from evenstep.engine.compiling import Compiler
from evenstep.engine.engine import Engine
from evenstep.engine.fake import faking, make_fake
from evenstep.engine.parallel.chain import check_chain
from evenstep.engine.parallel.checks import check_layout
from evenstep.engine.parallel.grid import Grid
from evenstep.engine.precision import Numerics
from evenstep.engine.world import World
from evenstep.errors import UsageError
from evenstep.inputs.record import Inputs
from evenstep.models import ModelFactory, check_saveable
from evenstep.optim.build import Updaters
from evenstep.optim.groups import freeze, group_names
from evenstep.protocols import Stored, Task
from evenstep.runs.folder import RunFolder
from evenstep.seeding import seed_all
from evenstep.training.inheritance import Inheritance
from evenstep.training.progress import Progress


@dataclass(frozen=True)
class Experiment:
    settings: Settings
    data: Data
    plan: Plan
    task: Task
    model: ModelFactory
    origin: Origin | None
    code: Snapshot
    fingerprints: Fingerprints
    inputs: Inputs
    """What is known to be read before training begins."""
    objections: tuple[str, ...] = ()
    """Reasons to refuse a run that has not begun. A stored run goes on in spite of them."""
    inheritance: Inheritance | None = None

    found_id: str | None = None

    @cached_property
    def key(self) -> str:
        """The hash of the settings and fingerprints, and the id of the first run that has them."""
        return run_id(self.settings, self.fingerprints)

    @property
    def run_id(self) -> str:
        return self.found_id or self.key

    @property
    def has_targets(self) -> bool:
        return bool(targets_of(self.settings))

    def laid_out(self, layout: Layout) -> Self:
        return replace(self, plan=replace(self.plan, layout=layout))

    def loader(self, world: World) -> Loader:
        hardware = self.settings.hardware
        gpu = world.device if world.device.type == "cuda" and not hardware.device_memory else None
        return Loader(self.plan.layout, world.rank, hardware.workers, hardware.prefetch, gpu)

    def batches(self, loader: Loader, progress: Progress) -> Generator[StepBatch]:
        """Those of the steps that follow."""
        position = progress.cursor, progress.step
        order = Restartable(partial(global_batches, self.data, self.plan, self.settings, *position))
        return loader.training(self.data.splits["train"], order)

    def cautions(self) -> Iterator[str]:
        yield from self.data.notes
        yield from self.inheritance.notes() if self.inheritance else ()
        yield from cautions(self.settings, self.plan)
        if not self.data.is_repeatable:
            yield (
                "The same sample differs from one read to the next, so this run cannot be repeated "
                "or resumed exactly. Draw from the global generators of torch, NumPy or random, "
                "which are seeded for each sample."
            )

    def check_model(self) -> None:
        """Try the layout and the name patterns on a model without values.

        Not every model can be built or run so. A run checks the real one again.
        """
        optimizer, parallel = self.settings.optimizer, self.settings.parallel
        has_patterns = optimizer.freeze or optimizer.groups or getattr(optimizer, "adamw_for", ())
        has_patterns = has_patterns or getattr(self.settings.model, "lora_modules", ())
        if not has_patterns and parallel == Replicated(name="ddp"):
            return
        numerics = Numerics(self.settings.precision, torch.device("cpu"))
        is_chain_in_doubt = parallel.pipeline > 1 and (
            isinstance(self.settings.model, Target) or parallel.plan != ShardingPlan()
        )
        with _unless_values_are_needed():
            model = self.sketch()
            group_names(model, optimizer)
            parts = check_layout(model, self.plan.layout, self.plan.data.tokens_per_sample)
            if is_chain_in_doubt:
                inputs = numerics.place_input(self.data.first_batch(2).input)
                with faking():
                    check_chain(make_fake(model, numerics.weight_type), parts, inputs)

    def check_weights_fit(self, folder: RunFolder, weights: Mapping[str, Stored]) -> None:
        """Refuses edits after which the model no longer takes the weights of its run."""
        with _unless_values_are_needed():
            shapes = {name: tuple(t.shape) for name, t in self.sketch().state_dict().items()}
            if differing := misfits(weights, shapes):
                raise UsageError(
                    f"accept_edits=true: the edited model does not fit the run in "
                    f"{folder.shown()}. Weights {differing}. Leave it out, to start a new run."
                )

    def sketch(self) -> nn.Module:
        return self._prepared(self.model.sketch())

    def build_model(self) -> nn.Module:
        model = self.model.build()
        check_saveable(model)
        return self._prepared(model)

    def _prepared(self, model: nn.Module) -> nn.Module:
        freeze(model, self.settings.optimizer.freeze)
        if not model.training:  # Otherwise, parts that it has put in eval mode stay so.
            model.train()
        return model

    def build_engine(
        self, world: World, in_eval_mode: bool = False, graphs: Path | None = None
    ) -> Engine:
        """What is compiled is written to the folder `graphs`."""
        settings, plan = self.settings, self.plan
        seed_all(settings.seed, world.device)
        model = self.build_model()
        if in_eval_mode:
            _keep_in_eval_mode(model)
        parts = check_layout(model, plan.layout, plan.data.tokens_per_sample)
        targets = math.prod(self.data.spec.target_shape or ()) or 1
        usual_weight = plan.epoch.usual_batch * targets
        updaters = Updaters(settings.optimizer, model)
        grid = Grid(plan.layout, world, self.has_target_per_position)
        compiler = Compiler(settings.compile, self.data.varies_in_shape, graphs)
        return Engine(model, parts, self.task, updaters, settings, grid, compiler, usual_weight)

    @property
    def has_target_per_position(self) -> bool:
        spec = self.data.spec
        length = self.plan.data.tokens_per_sample or (spec.input_shape or (None,))[0]
        return self.task.takes_parts and (spec.target_shape or ())[:1] == (length,)


@contextmanager
def _unless_values_are_needed() -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception:
        return


def _keep_in_eval_mode(model: nn.Module) -> None:
    model.eval()
    for module in model.modules():
        if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass in eval mode.
            module.training, module.dropout = True, 0.0
