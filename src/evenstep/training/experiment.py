"""An experiment with its data loaded: enough to plan it, name it and build its engine."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Self

import torch
from torch import nn

from evenstep.checkpoint.origin import Origin, find_origin
from evenstep.checkpoint.store import CheckpointStore
from evenstep.config.fields import Section, Target
from evenstep.config.identity import Fingerprints, run_id
from evenstep.config.layout import Layout
from evenstep.config.parallel import Replicated, ShardingPlan
from evenstep.config.plan import Plan, make_plan
from evenstep.config.problem import HuggingFace
from evenstep.config.procedure import Init
from evenstep.config.settings import Settings, kind_of
from evenstep.config.user_code import Snapshot, take_snapshot, targets_of
from evenstep.config.wording import cautions
from evenstep.data import load_data
from evenstep.data.codec import Codec, Wishes
from evenstep.data.splits import Data
from evenstep.data.streams import Stream
from evenstep.engine.engine import Engine
from evenstep.engine.fake import faking, make_fake
from evenstep.engine.parallel.chain import check_chain
from evenstep.engine.parallel.checks import check_layout
from evenstep.engine.parallel.grid import Grid
from evenstep.engine.precision import Numerics
from evenstep.engine.world import World
from evenstep.errors import UsageError
from evenstep.models import ModelFactory, check_saveable, huggingface, model_factory
from evenstep.optim.build import Updaters, check_target
from evenstep.optim.groups import freeze, group_names
from evenstep.protocols import Task
from evenstep.runs.folder import RunFolder
from evenstep.seeding import seed_all
from evenstep.tasks import build_task
from evenstep.training.preprocessing import Preprocessing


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

    @property
    def run_id(self) -> str:
        return run_id(self.settings, self.fingerprints)

    def laid_out(self, layout: Layout) -> Self:
        return replace(self, plan=replace(self.plan, layout=layout))

    def cautions(self) -> Iterator[str]:
        yield from self.data.notes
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

    def build_engine(self, world: World, in_eval_mode: bool = False) -> Engine:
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
        return Engine(model, parts, self.task, updaters, settings, grid, usual_weight)

    @property
    def has_target_per_position(self) -> bool:
        spec = self.data.spec
        length = self.plan.data.tokens_per_sample or (spec.input_shape or (None,))[0]
        return self.task.takes_parts and (spec.target_shape or ())[:1] == (length,)


class Preparer:
    """Remembers what the points of a sweep have in common: above all, their data."""

    def __init__(self) -> None:
        self._data: tuple[object, Data] | None = None
        self._snapshot = cache(take_snapshot)
        self._origin = cache(_find_origin)

    def prepare(
        self, settings: Settings, code: Snapshot | None = None, saved: Preprocessing | None = None
    ) -> Experiment:
        """Find every mistake that can be found without allocating the model.

        With what a run has `saved`, its tokenizer, scaling and model's sizes are used.
        """
        code = code or self._snapshot(targets_of(settings))
        check_target(settings.optimizer)
        recorded = _recorded_origin(settings)
        origin, weights_id = (None, recorded) if recorded else self._origin(settings.init)
        data = self._load(settings.data, _wishes(settings, saved), saved.codec if saved else None)
        _check_stream_settings(settings, data)
        plan = make_plan(settings, data.size)
        task = build_task(settings.task, data.spec)
        if task.metric_names:
            settings.eval.check_metric([f"val/{name}" for name in task.metric_names])
        spec, folder = (saved.spec, saved.folder) if saved else (data.spec, None)
        model = model_factory(settings.model, settings.task, spec, folder)
        if origin and origin.checkpoint and "progress" in settings.init.load:
            _check_steps_are_left(settings, plan, done=origin.checkpoint.progress()["step"])
        fingerprints = Fingerprints(
            data.fingerprint, code.fingerprint, weights_id, model.fingerprint
        )
        return Experiment(settings, data, plan, task, model, origin, code, fingerprints)

    def _load(self, settings: Section, wishes: Wishes, codec: Codec | None) -> Data:
        if self._data is None or self._data[0] != (settings, wishes):
            self._data = None  # Two data sets may not fit in memory.
            self._data = (settings, wishes), load_data(settings, wishes, codec)
        return self._data[1]


def _wishes(settings: Settings, saved: Preprocessing | None) -> Wishes:
    model, task = settings.model, kind_of("task", settings.stored()["task"]) or "custom"
    if isinstance(model, HuggingFace) and not saved:
        return Wishes(task, tokenizer=str(huggingface.fetch(model)))
    return Wishes(task)


def _check_stream_settings(settings: Settings, data: Data) -> None:
    train, split = settings.train, data.splits["train"]
    if train.samples_per_epoch and not (isinstance(split, Stream) and not split.seeks):
        raise UsageError(
            f"train.samples_per_epoch={train.samples_per_epoch}: this data is counted, and has "
            f"{data.size.train:,} samples. Remove it."
        )
    is_windowed = isinstance(split, Stream) and train.shuffle
    if train.shuffle_window != train.defaults()["shuffle_window"] and not is_windowed:
        raise UsageError(
            f"train.shuffle_window={train.shuffle_window}: only a shuffled stream uses it."
        )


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


def _recorded_origin(settings: Settings) -> str | None:
    """A run that has a checkpoint of its own can do without an `init.path` that is gone."""
    if not settings.init.path or Path(settings.init.path).exists() or settings.fresh:
        return None
    folder = RunFolder(Path(settings.run_dir)) if settings.run_dir else None
    result = folder.read_result() if folder else None
    has_saved = folder and CheckpointStore(folder.checkpoints).newest()
    return result.init_fingerprint if result and has_saved else None


def _find_origin(init: Init) -> tuple[Origin | None, str | None]:
    if not init.path:
        return None, None
    origin = find_origin(f"init.path={init.path}", Path(init.path), init.load != ("model",))
    return origin, origin.fingerprint()


def _check_steps_are_left(settings: Settings, plan: Plan, done: int) -> None:
    if plan.steps and done >= plan.steps:
        raise UsageError(
            f"train.duration={settings.train.duration} ends at step {plan.steps:,}, and init.path "
            f"is at step {done:,} already. Give the total length, earlier steps included."
        )
