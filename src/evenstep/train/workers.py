"""`hardware.tune_workers`. The batches are the same for any number, so only speed is at stake."""

import itertools
import logging
import time
from contextlib import closing
from dataclasses import replace

from evenstep.data.loader import Loader
from evenstep.data.streams import Stream
from evenstep.parallel.world import World
from evenstep.train.experiment import Experiment
from evenstep.train.state import TrainState

log = logging.getLogger(__name__)


def tuned_loader(experiment: Experiment, world: World, progress: TrainState) -> Loader:
    loader, steps = experiment.loader(world), experiment.settings.hardware.tune_workers
    if not steps:
        return loader
    most = 1 if isinstance(experiment.data.splits["train"], Stream) else loader.workers
    counts = sorted({0, most, *(2**power for power in range(most.bit_length()))})
    own = [_seconds(experiment, replace(loader, workers=n), progress, steps) for n in counts]
    seconds = dict(zip(counts, world.add_up(own), strict=True))
    times = (f"{1000 * total / world.size / steps:.3g} ms with {n}" for n, total in seconds.items())
    log.info("By the number of workers, a batch loads in %s.", ", ".join(times))
    return replace(loader, workers=min(counts, key=seconds.__getitem__))


def _seconds(experiment: Experiment, loader: Loader, progress: TrainState, steps: int) -> float:
    with closing(experiment.batches(loader, progress)) as batches:
        for _ in itertools.islice(batches, max(1, loader.workers)):  # Until each has started.
            pass
        started = time.perf_counter()
        for _ in itertools.islice(batches, steps):
            pass
        return time.perf_counter() - started
