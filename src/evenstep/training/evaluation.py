"""Exact metrics for a whole split, on any number of ranks."""

import itertools
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from evenstep.data.loading import Loader
from evenstep.engine.engine import Engine
from evenstep.runs.metrics import Row
from evenstep.training.experiment import Experiment
from evenstep.training.progress import Progress

_NORM_STEPS = 50
"""As many as the authors of schedule-free optimizers advise."""


def evaluate(
    experiment: Experiment,
    engine: Engine,
    loader: Loader,
    split: str,
    should_stop: Callable[[], object] = lambda: False,
    turn: int = 0,
) -> Row | None:
    """None if any rank stopped early. A long evaluation must not use up the time left to save."""
    stopped = False

    def goes_on(_: object) -> bool:
        nonlocal stopped
        stopped = bool(should_stop())
        stopped = engine.world.anyone(stopped)[0] if loader.layout.in_lockstep else stopped
        return not stopped

    dataset, most = experiment.data.splits[split], experiment.settings.eval.max_samples
    with closing(loader.evaluation(dataset, split, most, turn)) as batches:
        metrics = engine.evaluate(itertools.takewhile(goes_on, batches))
    if engine.world.anyone(stopped)[0]:
        return None
    return {f"{split}/{name}": value for name, value in metrics.items()}


def recompute_batch_norm(experiment: Experiment, engine: Engine, loader: Loader) -> None:
    """Takes batch norm's statistics anew, from the batches that a run begins with."""
    steps = min(_NORM_STEPS, experiment.plan.epoch.pass_steps or _NORM_STEPS)
    layout = loader.layout
    layout = replace(layout, micro_batch=min(layout.micro_batch, layout.eval_micro_batch))
    with closing(experiment.batches(replace(loader, layout=layout), Progress())) as batches:
        some = itertools.islice(batches, steps)
        engine.recompute_batch_norm(batch for step in some for batch in step.micro_batches)


def rehearse_custom_task(experiment: Experiment, engine: Engine, loader: Loader) -> None:
    """A custom task's metrics are known only by running them. Better now than after training."""
    splits = [dataset for split, dataset in experiment.data.splits.items() if split != "train"]
    if experiment.task.metric_names or not splits:
        return
    with closing(loader.evaluation(splits[0], "val", None)) as batches:
        names = engine.evaluate(itertools.islice(batches, 1)).keys() - {"count"}
    experiment.settings.eval.check_metric([f"val/{name}" for name in sorted(names)])
