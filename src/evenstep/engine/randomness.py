"""The random numbers that a model or a task draws in a pass."""

from collections.abc import Iterator
from contextlib import contextmanager

from evenstep.parallel.dims import ParallelDims
from evenstep.protocols import MicroBatch
from evenstep.seeding import derive_seed, seed_all

Position = tuple[int | str, ...]


class Randomness:
    """Makes what a pass draws a function of its position in the run, so that it can be replayed."""

    def __init__(self, seed: int, dims: ParallelDims) -> None:
        self._seed, self._dims = seed, dims

    @contextmanager
    def of(self, position: Position, batch: MicroBatch) -> Iterator[None]:
        """Encloses code that computes on `batch`."""
        place = self._dims.place
        where = batch.start, place.pipeline, place.context
        seed_all(derive_seed(self._seed, *position, *where), self._dims.world.device)
        yield
