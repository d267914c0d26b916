"""Loads one rank's share of each batch, in this process or in worker processes."""

import itertools
import logging
import pickle
import signal
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from math import ceil
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from evenstep.config.layout import Layout
from evenstep.config.parallel import Replicated
from evenstep.data.batches import Indexed, Indices, Samples, load_batch, load_measured, on_device
from evenstep.data.sampler import Cursor, GlobalBatch
from evenstep.data.splits import Split
from evenstep.data.streams import Reading, Stream, read_rotated
from evenstep.errors import UsageError
from evenstep.processes import PAUSE_SIGNALS, START_METHOD, exit_with_parent
from evenstep.protocols import MicroBatch
from evenstep.seeding import derive_seed
from evenstep.torch_private import stop_workers

log = logging.getLogger(__name__)

Request = TypeVar("Request")
Result = TypeVar("Result")

_LONG_EVALUATION = 100_000
_SHARED_UP_TO = 4
_STREAM_PREFETCH = 8
_RESIDENT_SHARE = 0.02
"""The share of a GPU that data may take. The estimate of a run's memory leaves it free."""


@dataclass(frozen=True)
class StepBatch:
    """This rank's micro-batches for one step."""

    micro_batches: list[MicroBatch]
    global_size: int
    end: Cursor
    """The position after this step. It travels with the batch, so prefetching cannot move it."""
    lengths: frozenset[int | None]
    """The token counts of this rank's samples, with None where they differ or are unknown."""
    source: GlobalBatch | None = None
    """The global batch, from which `Loader.whole` loads all ranks' samples."""


@dataclass(frozen=True)
class Restartable(Generic[Request]):
    """An iterable that, unlike a generator, can be handed to a worker that is not forked."""

    start: Callable[[], Iterator[Request]]

    def __iter__(self) -> Iterator[Request]:
        return self.start()


@dataclass(frozen=True)
class Loader:
    """Turns global batches and evaluation splits into this rank's micro-batches."""

    layout: Layout
    rank: int
    workers: int
    prefetch: int | None = None
    gpu: torch.device | None = None
    """Where to keep training data that is small enough."""
    keeps_sources: bool = False
    """Whether `whole` may be called. A worker then has to send a stream's samples too."""

    def training(self, dataset: Split, batches: Iterable[GlobalBatch]) -> Generator[StepBatch]:
        """Yields this rank's share of each global batch."""
        if self.gpu and not self.workers:
            room = _RESIDENT_SHARE * torch.cuda.get_device_properties(self.gpu).total_memory
            dataset = on_device(dataset, self.gpu, int(room))
        return self._load(dataset, partial(self._load_step, dataset), batches)

    def whole(self, dataset: Split, batch: StepBatch) -> MicroBatch:
        """Returns a step's global batch in one piece, as a single device gets it."""
        assert batch.source
        return self.unsplit()._load_step(dataset, batch.source).micro_batches[0]

    def unsplit(self) -> "Loader":
        """Returns a loader that gives each global batch, and each split, as one micro-batch."""
        return Loader(Layout(Replicated(name="ddp"), 1, 1, sys.maxsize, sys.maxsize, 1), 0, 0)

    def evaluation(
        self, dataset: Split, split: str, most: int | None, turn: int = 0
    ) -> Generator[MicroBatch]:
        """Yields this rank's micro-batches, so that each sample counts on one data-parallel rank.

        Each `turn` takes the `most` samples that follow those of the turn before.
        """
        # Of its own, or a split that is drawn at random would repeat another.
        seed, first = derive_seed("evaluation", split), turn * (most or 0)
        if isinstance(dataset, Stream):
            batches = Restartable(partial(self._evaluation_stream, dataset, seed, first, most))
            return self._load(dataset, _unchanged, batches)
        total, micro = len(dataset), self.layout.eval_micro_batch
        size = min(total, most or total)
        offset, stride = self._data_rank * micro, self.layout.data_parallel * micro
        starts = range(offset, size + offset * self.layout.in_lockstep, stride)
        requests = (np.arange(start, min(start + micro, size)) for start in starts)
        load = partial(_load_places, dataset, first, seed)
        return self._load(dataset, load, requests)

    def _evaluation_stream(
        self, stream: Stream, seed: int, first: int, most: int | None
    ) -> Iterator[MicroBatch]:
        micro = self.layout.eval_micro_batch
        samples: Iterator[Any] = itertools.islice(read_rotated(stream, Reading(seed), first), most)
        if most is None and stream.size is None:
            samples = _warning_if_long(samples)
        before = 0
        while some := list(itertools.islice(samples, micro * self.layout.data_parallel)):
            own = np.arange(len(some))[self._data_rank * micro :][:micro]
            if len(own) or self.layout.in_lockstep:
                batch = _load_places(Samples.of(stream, some), 0, 0, own)
                yield batch._replace(start=before + batch.start)
            before += len(some)

    @cached_property
    def _data_rank(self) -> int:
        return self.layout.place(self.rank).data

    def _load_step(self, split: Split, batch: GlobalBatch) -> StepBatch:
        dataset: Any = batch.samples or split
        layout, size, rank = self.layout, len(batch.indices), self._data_rank
        first = ceil(size * rank / layout.data_parallel)
        last = ceil(size * (rank + 1) / layout.data_parallel)
        # In lockstep, every rank makes as many passes as the one with the largest share.
        share = ceil(size / layout.data_parallel) if layout.in_lockstep else last - first
        count = max(1, ceil(share / layout.micro_batch))
        # Even parts, since a short batch's last part could be one sample, which batch norm refuses.
        own = batch.indices[first:last]
        parts = np.array_split(own, count) if count > 1 else [own]
        spare = batch.indices[: layout.micro_batch]
        loaded = [load_measured(dataset, p if len(p) else spare, batch.seed) for p in parts]
        starts = itertools.accumulate(map(len, parts), initial=first)
        micro_batches = list(map(MicroBatch, (x[0] for x in loaded), map(len, parts), starts))
        lengths, source = frozenset(x[1] for x in loaded), batch if self.keeps_sources else None
        return StepBatch(micro_batches, size, batch.end, lengths, source)

    def _load(
        self, dataset: Split, load: Callable[[Request], Result], requests: Iterable[Request]
    ) -> Generator[Result]:
        """Yields `load(request)` for each request in order, from the workers if there are any."""
        if not self.workers:
            yield from map(load, requests)
            return
        options: Any = {
            "dataset": _Requests(load),
            "sampler": requests,
            "num_workers": self.workers,
            "prefetch_factor": self.prefetch,
        }
        if isinstance(dataset, Stream):  # It has to be read in order, so by one worker.
            options = {"dataset": _InOrder(load, requests), "num_workers": 1}
            options["prefetch_factor"] = self.prefetch or _STREAM_PREFETCH
        loader = DataLoader(
            **options,
            batch_size=None,
            collate_fn=_unchanged,
            worker_init_fn=_start_worker,
            multiprocessing_context=START_METHOD,
        )
        iterator = iter(loader)
        try:
            for loaded in iterator:
                if isinstance(loaded, UsageError):
                    raise loaded
                yield pickle.loads(loaded) if isinstance(loaded, bytes) else loaded
        finally:
            # Left to the garbage collector, a traceback could keep the workers alive until exit,
            # where Python would wait for ever for them to heed the SIGTERM that they ignore.
            stop_workers(iterator)


def _warning_if_long(samples: Iterator[Any]) -> Iterator[Any]:
    for number, sample in enumerate(samples):
        if number == _LONG_EVALUATION:
            log.warning("Evaluation has read %d samples. Set eval.max_samples to end it.", number)
        yield sample


def _load_places(dataset: Indexed, first: int, seed: int, places: Indices) -> MicroBatch:
    """Loads the samples at these places after the `first`, or with none, a dummy batch."""
    if not len(places):
        return MicroBatch(load_batch(dataset, np.arange(1), seed), 0)
    batch = load_batch(dataset, (first + places) % len(dataset), seed)
    return MicroBatch(batch, len(places), int(places[0]))


@dataclass
class _Requests(Dataset[Any], Generic[Request]):
    load: Callable[[Request], Any]

    def __getitem__(self, request: Request) -> Any:
        try:
            loaded = self.load(request)
        except UsageError as error:
            return error  # Raised here, torch would put a traceback into its message.
        # A tensor in shared memory holds a file descriptor, and too many of them hang the loader.
        is_large = isinstance(loaded, StepBatch) and len(loaded.micro_batches) > _SHARED_UP_TO
        return pickle.dumps(loaded) if is_large else loaded


@dataclass
class _InOrder(IterableDataset[Any], Generic[Request]):
    load: Callable[[Request], Any]
    requests: Iterable[Request]

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from map(_Requests(self.load).__getitem__, self.requests)
        except UsageError as error:
            yield error


def _unchanged(loaded: Any) -> Any:
    return loaded


def _start_worker(_worker: int) -> None:
    """Makes a worker ignore the signals that Slurm and terminals send to every process.

    The run needs its workers until it has saved.
    """
    exit_with_parent()
    for number in PAUSE_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
