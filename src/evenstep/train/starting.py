"""What a run starts from: its own checkpoint, what `init` takes of another run, or nothing."""

import itertools
import logging
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace

from evenstep.checkpoint.store import Checkpoint
from evenstep.checkpoint.tensors import check_fit, misfits
from evenstep.config.sections import Init
from evenstep.data.loader import Loader
from evenstep.data.sampler import cursor_after
from evenstep.engine.engine import Engine
from evenstep.engine.parameters import without
from evenstep.engine.statistics import Statistics
from evenstep.errors import UsageError
from evenstep.protocols import Stored
from evenstep.train.experiment import Experiment
from evenstep.train.state import TrainState

log = logging.getLogger(__name__)


def starting_progress(experiment: Experiment, checkpoint: Checkpoint | None) -> TrainState:
    if checkpoint:
        return TrainState.from_saved(checkpoint.progress())
    progress, origin, settings = TrainState(), experiment.origin, experiment.settings
    if origin and origin.checkpoint and "progress" in settings.init.load:
        progress = TrainState.from_saved(origin.checkpoint.progress()).handed_on()
    if (skipped := experiment.plan.skipped_steps) is not None:
        progress.cursor = cursor_after(experiment.data, experiment.plan, settings, skipped)
    return progress


def restore(experiment: Experiment, engine: Engine, checkpoint: Checkpoint | None) -> None:
    origin, init = experiment.origin, experiment.settings.init
    if checkpoint:
        engine.load_weights(checkpoint.weights())
        engine.load_optimizer_state(checkpoint.optimizer(), with_weights=True)
    elif origin and init.load != ("progress",):
        assert experiment.inheritance
        offered, matching = origin.weights(), experiment.inheritance.matching
        weights = _fitting(init, matching.apply(offered), engine)
        if "model" in init.load:
            engine.start_from(weights)
        if origin.checkpoint and "optimizer" in init.load:
            stale = offered.keys() - weights.keys() | matching.moves.keys()
            saved = without(origin.checkpoint.optimizer(), stale)
            engine.load_optimizer_state(saved, with_weights="model" in init.load)


def _fitting(init: Init, offered: Mapping[str, Stored], engine: Engine) -> Mapping[str, Stored]:
    setting, shapes = f"init.path={init.path}", engine.shapes
    if init.strict:
        check_fit(setting, offered, shapes, ", or init.strict=false to take those that fit")
        return offered
    fitting = {name: t for name, t in offered.items() if shapes.get(name) == tuple(t.shape)}
    others = misfits(offered, shapes)
    if not fitting:
        raise UsageError(f"None of the weights in {setting} fits the model. Weights {others}.")
    if others:
        log.info(
            "Note: init takes %d of %d weights. Weights %s.", len(fitting), len(shapes), others
        )
    return fitting


def calibrate(
    experiment: Experiment, engine: Engine, loader: Loader, progress: TrainState
) -> Statistics:
    """On the batches that training will then begin with."""
    layout, statistics = loader.layout, Statistics(["activations"])
    micro_batch = min(layout.micro_batch, layout.eval_micro_batch)
    loader = replace(loader, layout=replace(layout, micro_batch=micro_batch))
    with closing(experiment.batches(loader, progress)) as batches:
        steps = itertools.islice(batches, experiment.plan.calibration_steps)
        engine.calibrate((batch for step in steps for batch in step.micro_batches), statistics)
    return statistics
