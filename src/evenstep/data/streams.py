"""Streams: data that can only be read in order."""

import itertools
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

from evenstep.errors import UsageError
from evenstep.seeding import derive_seed, seed_host

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reading:
    """What decides the order of one pass over a stream."""

    seed: int = 0
    epoch: int = 0
    window: int = 1
    """How many samples are shuffled together."""


class Stream(ABC):
    """A split that is read in order.

    Every rank reads all of it, so that the batches do not depend on how many ranks there are.
    """

    size: int | None = None
    seeks = False
    """Whether it can start in the middle without reading what comes before."""

    @property
    def arrangement(self) -> str | None:
        """Names what its shuffled order depends on besides its samples, such as their storage."""
        return None

    @abstractmethod
    def read(self, reading: Reading, start: int = 0) -> Iterator[Any]:
        """Yields the samples from number `start` on, the same ones for the same `reading`."""


class OwnStream(Stream):
    """A user's `IterableDataset`."""

    def __init__(self, dataset: Iterable[Any]) -> None:
        self.dataset = dataset
        self.size = len(dataset) if isinstance(dataset, Sized) else None
        for name in ("collate_fn", "num_classes", "classes", "fingerprint"):
            setattr(self, name, getattr(dataset, name, None))

    def read(self, reading: Reading, start: int = 0) -> Iterator[Any]:
        return itertools.islice(self._samples(reading), start, None)

    def _samples(self, reading: Reading) -> Iterator[Any]:
        if set_epoch := getattr(self.dataset, "set_epoch", None):
            set_epoch(reading.epoch)
        seed_host(seed := derive_seed(reading.seed, "samples", reading.epoch))
        source, ended = iter(self.dataset), object()
        for index in itertools.count():
            # Or else what it draws would depend on what training has drawn in between.
            seed_host(derive_seed(seed, index))
            if (sample := next(source, ended)) is ended:
                return
            yield sample


def of_length(stream: Stream, reading: Reading, length: int) -> Iterator[Any]:
    """Yields exactly `length` samples, cutting or repeating a stream that misstates its length."""
    given = 0
    for given, sample in enumerate(stream.read(reading), start=1):
        if given > length:
            _say_once(
                reading, f"The stream has more than {length:,} samples. Each epoch ends there."
            )
            return
        yield sample
    require_samples(given)
    if given < length:
        _say_once(reading, f"The stream has {given:,} samples, and is repeated to fill {length:,}.")
        again = itertools.chain.from_iterable(map(stream.read, itertools.repeat(reading, length)))
        yield from itertools.islice(again, length - given)


def read_rotated(stream: Stream, reading: Reading, start: int) -> Iterator[Any]:
    """Yields the samples from `start` on, and then those before. `start` may be past the end."""
    if start:
        length = stream.size or sum(1 for _ in itertools.islice(stream.read(reading), start + 1))
        start %= length
    yield from stream.read(reading, start)
    yield from itertools.islice(stream.read(reading), start)


def require_samples(count: int) -> None:
    if not count:
        raise UsageError("data: the stream is empty. Each call of its __iter__ must start it anew.")


def _say_once(reading: Reading, message: str) -> None:
    if reading.epoch == 0:
        log.warning(message)
