"""Users' streams of ids, for `toys.Traced`."""

import itertools
import random
from pathlib import Path

import torch
from torch.utils.data import IterableDataset

from tests.support import toys

PREFIX = "tests.support.streams"


class Counter(IterableDataset):
    """It knows nothing of ranks or workers, and has no length."""

    def __init__(self, size, noise):
        self.size, self.noise = size, noise

    def __iter__(self):
        for number in itertools.islice(itertools.count(), self.size):
            changed = number == 45 and Path("changed").exists()
            yield (
                torch.tensor([float(number)]),
                self.noise * (random.random() + torch.rand(())) + changed,
            )


def counters(train=100, val=11, noise=0.0):
    return {"train": Counter(train, noise), "val": Counter(val, noise)}


STREAM = f"{toys.IDS} data._target_={PREFIX}.counters"


def ids_by_step(lab, *arguments, into="run", **options):
    """Those that each step of this start has seen, on any rank."""
    trace = lab.path / f"trace-{len(list(lab.path.glob('trace-*')))}"
    trace.mkdir()
    lab.train(*arguments, into=into, env={"TRACE": str(trace)}, **options)
    return [sum(shares, []) for shares in zip(*toys.read_trace(trace), strict=True)]  # noqa: RUF017
