"""Evaluating saved weights, for `evenstep eval`."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from evenstep.checkpoint.origin import find_origin
from evenstep.checkpoint.tensors import check_fit
from evenstep.config.duration import Duration
from evenstep.config.files import FileData
from evenstep.config.settings import Settings
from evenstep.data.samples import AllSamples
from evenstep.data.splits import Data
from evenstep.engine.world import World
from evenstep.errors import UsageError
from evenstep.inputs.changes import Checker, in_words
from evenstep.inputs.tracing import TRACER
from evenstep.runs.metrics import Row
from evenstep.runs.reopening import Reopened
from evenstep.training.evaluation import evaluate
from evenstep.training.experiment import Experiment
from evenstep.training.inheritance import changes, doubts, recall
from evenstep.training.matching import meanings_of
from evenstep.training.preparing import Preparer
from evenstep.training.preprocessing import Preprocessing, classes_of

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
    if len(experiment.data.splits) < 2:
        raise UsageError(f"The data of {run.source} has no val or test split. Add one to evaluate.")
    _check_meanings(experiment.data, saved or Preprocessing.read(run.folder.preprocessing))
    experiment = replace(experiment, data=_held_out(experiment, run))
    splits = [split for split in experiment.data.splits if split != "train"]
    if run.folder.inputs.exists():
        # What the data holds may differ on purpose, and has its own warning.
        now = replace(experiment.inputs, values={})
        if changed := Checker(TRACER.search_path).changes(run.folder.inputs, now):
            log.warning("Since the run was trained, %s.", in_words(changed))
    elif run.result and run.result.code_fingerprint != experiment.fingerprints.code:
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


def _check_meanings(data: Data, saved: Preprocessing) -> None:
    """Refuses data that numbers its classes or tokens in its own way, such as a user's."""
    trained = meanings_of(saved.codec, saved.class_names)
    for kind, own in meanings_of(data.codec, classes_of(data)).items():
        for place, (new, old) in enumerate(zip(own, trained.get(kind, own), strict=False)):
            if new != old:
                raise UsageError(
                    f"data: number {place} of the {kind} is {new.name!r}, and in training it was "
                    f"{old.name!r}. Evaluate on data that is numbered as the run's was."
                )


def _held_out(experiment: Experiment, run: Reopened) -> Data:
    """Returns the data, with only such samples in val and test as the run was not trained on."""
    data = experiment.data
    samples = AllSamples(data, experiment.settings.data)
    seen = recall(run.folder, samples)
    samples = samples.ready_for(seen.trained)
    is_same = data.fingerprint in (seen.fingerprint, run.result and run.result.data_fingerprint)
    if run.result and not is_same:
        log.warning("The data is not the same as when the run was trained.")
    is_recorded = data.fingerprint == seen.fingerprint and not samples.is_patient
    members = samples.members | seen.members if is_recorded else seen.divide(samples)
    scored = [split for split in members if split != "train"]
    if not any(len(members[split]) for split in scored):
        if not is_same:
            is_files = isinstance(experiment.settings.data, FileData)
            raise UsageError(
                f"The weights were trained on every sample of {' and '.join(scored)}, so none is "
                f"held out. Evaluate on new samples{', named with data.test_path' * is_files}."
            )
        log.warning("These scores are of samples that the run at its init.path was trained on.")
        return data
    for note in (*changes(samples, members), *doubts(seen, samples, run.folder)):
        log.info("Note: %s", note)
    return samples.divided(members)
