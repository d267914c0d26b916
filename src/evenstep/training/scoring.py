"""Evaluating saved weights, for `evenstep eval`."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from evenstep.checkpoint.origin import find_origin
from evenstep.checkpoint.tensors import check_fit
from evenstep.config.duration import Duration
from evenstep.config.settings import Settings
from evenstep.engine.world import World
from evenstep.errors import UsageError
from evenstep.runs.metrics import Row
from evenstep.runs.reopening import Reopened
from evenstep.training.evaluation import evaluate
from evenstep.training.preparing import Preparer
from evenstep.training.preprocessing import Preprocessing

log = logging.getLogger(__name__)


def score(settings: Settings, run: Reopened, sources: list[Path], world: World) -> Iterator[Row]:
    """The val and test metrics of the weights at each source, a run folder or a checkpoint."""
    origins = [world.ask_main(partial(find_origin, str(path), path, False)) for path in sources]
    # Nothing is trained, so any number of ranks will do, whatever the batch size.
    train = {"batch_size": world.size, "remainder": "keep", "duration": Duration.parse(10**18)}
    settings = settings.model_copy(update={"train": settings.train.model_copy(update=train)})
    is_same_kind = type(settings.data) is type(run.folder.read_settings().data)
    saved = Preprocessing.read(run.folder.preprocessing) if is_same_kind else None
    experiment = Preparer().prepare(settings, saved=saved)
    splits = [split for split in experiment.data.splits if split != "train"]
    if not splits:
        raise UsageError(f"The data of {run.source} has no val or test split. Add one to evaluate.")
    if run.result and run.result.data_fingerprint != experiment.fingerprints.data:
        log.warning("The data is not the same as when the run was trained.")
    if run.result and run.result.code_fingerprint != experiment.fingerprints.code:
        log.warning("The code of a _target_ has changed since the run was trained.")
    for note in experiment.data.notes:
        log.info("Note: %s", note)

    engine = experiment.build_engine(world)
    loader = experiment.loader(world)
    for origin in origins:
        check_fit(origin.path, weights := origin.weights(), engine.shapes)
        engine.load_weights(weights)
        log.info("Evaluating %s", origin.path)
        metrics: Row = {}
        for split in splits:
            metrics |= evaluate(experiment, engine, loader, split) or {}
        yield metrics
