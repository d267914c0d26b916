"""One rank's share of each batch, loaded here or by workers."""

import pickle
import signal
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
from torch.utils.data import DataLoader, Dataset

from evenstep.config.layout import Layout
from evenstep.data.batches import Indexed, Indices, load_batch
from evenstep.data.order import Cursor, GlobalBatch
from evenstep.errors import UsageError
from evenstep.processes import PAUSE_SIGNALS, START_METHOD, exit_with_parent
from evenstep.protocols import MicroBatch

Request = TypeVar("Request")
Loaded = TypeVar("Loaded")

_EVALUATION_SEED = 0
_SHARED_UP_TO = 4


@dataclass(frozen=True)
class StepBatch:
    micro_batches: list[MicroBatch]
    global_size: int
    end: Cursor
    """Travels with the batch, so that prefetching cannot move the saved position."""


@dataclass(frozen=True)
class Loader:
    layout: Layout
    rank: int
    workers: int

    def training(self, dataset: Indexed, batches: Iterable[GlobalBatch]) -> Generator[StepBatch]:
        return self._load(partial(self._load_step, dataset), batches)

    def evaluation(self, dataset: Indexed) -> Generator[MicroBatch]:
        """Each sample goes to one rank. None is repeated to even out the shares."""
        size, micro = len(dataset), self.layout.eval_micro_batch
        starts = range(self.rank * micro, size, self.layout.data_parallel * micro)
        requests = (np.arange(start, min(start + micro, size)) for start in starts)
        return self._load(partial(_load_micro_batch, dataset, seed=_EVALUATION_SEED), requests)

    def _load_step(self, dataset: Indexed, batch: GlobalBatch) -> StepBatch:
        size, ranks, micro = len(batch.indices), self.layout.data_parallel, self.layout.micro_batch
        first, last = (-(-size * rank // ranks) for rank in (self.rank, self.rank + 1))
        share = batch.indices[first:last]
        # Even parts, since a short batch's last part could be one sample, which batch norm refuses.
        parts = np.array_split(share, -(-len(share) // micro)) if len(share) else []
        micro_batches = [_load_micro_batch(dataset, part, batch.seed) for part in parts]
        if not micro_batches:
            stand_in = load_batch(dataset, batch.indices[:micro], batch.seed)
            micro_batches = [MicroBatch(*stand_in, size=0)]
        return StepBatch(micro_batches, size, batch.end)

    def _load(
        self, load: Callable[[Request], Loaded], requests: Iterable[Request]
    ) -> Generator[Loaded]:
        if not self.workers:
            yield from map(load, requests)
            return
        loader = DataLoader(
            _Requests(load),
            sampler=requests,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=self.workers,
            worker_init_fn=_start_worker,
            multiprocessing_context=START_METHOD,
        )
        iterator: Any = iter(loader)
        try:
            for loaded in iterator:
                if isinstance(loaded, UsageError):
                    raise loaded
                yield pickle.loads(loaded) if isinstance(loaded, bytes) else loaded
        finally:
            # Left to the garbage collector, a traceback could keep the workers alive until exit,
            # where Python would wait for ever for them to heed the SIGTERM that they ignore.
            iterator._shutdown_workers()


def _load_micro_batch(dataset: Indexed, indices: Indices, seed: int) -> MicroBatch:
    return MicroBatch(*load_batch(dataset, indices, seed), size=len(indices))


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


def _unchanged(loaded: Any) -> Any:
    return loaded


def _start_worker(_worker: int) -> None:
    """Slurm and terminals signal every process. The run needs its workers until it has saved."""
    exit_with_parent()
    for number in PAUSE_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
