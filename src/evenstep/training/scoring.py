"""Evaluating saved weights, for `evenstep eval`."""

import logging
from pathlib import Path

from evenstep.checkpoint.origin import find_origin
from evenstep.checkpoint.tensors import check_fit
from evenstep.config.duration import Duration
from evenstep.config.settings import Settings
from evenstep.data.loading import Loader
from evenstep.engine.world import World
from evenstep.errors import UsageError
from evenstep.runs.metrics import Row
from evenstep.runs.result import Result
from evenstep.training.evaluation import evaluate
from evenstep.training.experiment import Preparer

log = logging.getLogger(__name__)


def score(settings: Settings, source: Path, result: Result | None, world: World) -> Row:
    """The val and test metrics of the weights at `source`, a run folder or a checkpoint."""
    origin = world.ask_main(lambda: find_origin(str(source), source, needs_checkpoint=False))
    # Nothing is trained, so any number of ranks will do, whatever the batch size.
    train = {"batch_size": world.size, "remainder": "keep", "duration": Duration.parse(10**18)}
    experiment = Preparer().prepare(
        settings.model_copy(update={"train": settings.train.model_copy(update=train)})
    )
    splits = [split for split in experiment.data.splits if split != "train"]
    if not splits:
        raise UsageError(f"The data of {source} has no val or test split. Add one to evaluate.")
    if result and result.data_fingerprint != experiment.fingerprints.data:
        log.warning("The data is not the same as when the run was trained.")
    if result and result.code_fingerprint != experiment.fingerprints.code:
        log.warning("The code of a _target_ has changed since the run was trained.")

    engine, weights = experiment.build_engine(world), origin.weights()
    check_fit(origin.path, weights, engine.shapes)
    engine.load_weights(weights)
    log.info("Evaluating %s", origin.path)
    loader = Loader(experiment.plan.layout, world.rank, settings.hardware.workers)
    metrics: Row = {}
    for split in splits:
        metrics |= evaluate(experiment, engine, loader, split) or {}
    return metrics
