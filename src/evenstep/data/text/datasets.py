"""The data sets of text, which read from the cache's tokens or straight from the source."""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from evenstep.data.batches import Deterministic, Indices
from evenstep.data.digests import Digested, mix, of_texts
from evenstep.data.streams import Reading, Stream
from evenstep.data.text.corpus import Corpus
from evenstep.data.text.recipe import Collator, Recipe, Sample, class_of
from evenstep.data.text.source import Chunk, TextSource
from evenstep.seeding import derive_seed

_BLOCKS_PER_WINDOW = 16
_SMALLEST_BLOCK = 64


class _TextSplit:
    fingerprint: str | None = None

    def __init__(self, collator: Collator, labels: Sequence[str] | None) -> None:
        self.collate_fn, self.varies_in_length = collator, collator.trims
        self.num_classes = len(labels) if labels else collator.recipe.tokenizer.size
        self._recipe = collator.recipe
        self._classes = {label: number for number, label in enumerate(labels or ())}


class _ScannedSplit(_TextSplit):
    _chosen: range | Indices

    def __init__(self, corpus: Corpus, collator: Collator, labels: Sequence[str] | None) -> None:
        super().__init__(collator, labels)
        self._corpus = corpus
        self.fingerprint = f"{corpus.census.digest} {self.num_classes}"
        where = corpus.source.setting
        self._class_by_number = [class_of(x, self._classes, where) for x in corpus.census.labels]

    def digested(self, as_one: bool = False) -> Digested:
        """Returns the samples' digests.

        With `as_one` the whole split is one sample, so that a long stream needs no memory.
        """
        corpus, chosen, passages = self._corpus, self._chosen, self._corpus.passages()
        scheme = "labelled texts" if self._recipe.form.is_labelled else "texts"
        if isinstance(chosen, range):
            first = (passages.first - chosen.start).clip(0, len(chosen))
            stop = (passages.last + 1 - chosen.start).clip(0, len(chosen))
        else:
            first, stop = (
                chosen.searchsorted(passages.first),
                chosen.searchsorted(passages.last + 1),
            )
        passages = replace(passages, first=first, last=stop - 1).take(stop > first)
        if as_one:
            passages = replace(passages, first=0 * passages.first, last=0 * passages.last)
            return Digested(scheme, np.zeros(1, np.uint64), None, passages, is_packed=True)
        numbers = self._numbers()
        if self._recipe.pack:
            text = of_texts([f"{corpus.census.digest} {self._recipe.context}"])
            return Digested(scheme, mix(numbers.astype(np.uint64) + text), None, passages, True)
        return Digested(scheme, np.asarray(corpus.row_digests()[numbers]), None, passages)

    def _numbers(self) -> Indices:
        chosen = self._chosen
        return np.arange(chosen.start, chosen.stop) if isinstance(chosen, range) else chosen


class Cached(_ScannedSplit, Deterministic):
    """A map-style split whose tokens are memory-mapped from the cache."""

    def __init__(
        self,
        corpus: Corpus,
        collator: Collator,
        labels: Sequence[str] | None,
        chosen: range | Indices,
    ) -> None:
        super().__init__(corpus, collator, labels)
        self._chosen = chosen

    def __len__(self) -> int:
        return len(self._chosen)

    def __getitem__(self, index: int) -> Sample:
        (tokens, ends, targets), number = self._arrays, int(self._chosen[index])
        if self._recipe.pack:
            start = number * self._recipe.context
            return tokens[start : start + self._recipe.context + 1].astype(np.int32), 0.0
        own = tokens[ends[number - 1] if number else 0 : ends[number]].astype(np.int32)
        target = float(targets[number])
        return own, self._class_by_number[int(target)] if self._classes else target

    def picked(self, parts: Sequence[Self], indices: Indices) -> Self:
        """Returns the samples at `indices` of `parts`, which are splits of the same corpus."""
        picked = copy(self)
        picked._chosen = np.concatenate([part._numbers() for part in parts])[indices]
        return picked

    @cached_property
    def _arrays(self) -> tuple[NDArray[Any], ...]:
        corpus = self._corpus
        return tuple(map(np.asarray, (corpus.tokens(), corpus.ends(), corpus.targets())))

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the arrays: a worker that is not forked maps the files itself."""
        return {key: value for key, value in vars(self).items() if key != "_arrays"}


class FileStream(_ScannedSplit, Stream):
    """A split that is tokenised from its files as it is read.

    A shuffle window's samples come from blocks all over the files, so that sorted files mix too.
    """

    seeks = True
    _chosen: range

    def __init__(
        self, corpus: Corpus, collator: Collator, labels: Sequence[str] | None, chosen: range
    ) -> None:
        super().__init__(corpus, collator, labels)
        self._chosen, self.size = chosen, len(chosen)
        self._unit = self._recipe.context if self._recipe.pack else 1

    def read(self, reading: Reading, start: int = 0) -> Iterator[Sample]:
        edges = self._edges(reading.window)
        seed = derive_seed(reading.seed, "blocks", reading.epoch)
        order = np.random.RandomState(seed).permutation(len(edges) - 1)
        reached = np.cumsum(np.diff(edges)[order])
        for turn in range(int(np.searchsorted(reached, start, "right")), len(order)):
            stop = int(edges[order[turn] + 1])
            first = max(int(edges[order[turn]]), stop - int(reached[turn] - start))
            yield from itertools.islice(self._from(first), stop - first)

    @property
    def arrangement(self) -> str:
        return "blocks" if self._jumps else f"files {zlib.crc32(self._edges(window=2).tobytes())}"

    def _edges(self, window: int) -> Indices:
        first, stop, corpus = self._chosen.start, self._chosen.stop, self._corpus
        if window == 1:
            return np.array([first, stop])
        if self._jumps:
            block = max(_SMALLEST_BLOCK, window // _BLOCKS_PER_WINDOW)
            return np.append(np.arange(first, stop, block), stop)
        # Going to the middle of a packed file costs much, so each file is one block.
        chunks = np.flatnonzero(np.diff(corpus.places()[:, 0])) + 1
        inner = np.clip(corpus.starts()[chunks] // self._unit, first, stop)
        return np.unique([first, *inner, stop])

    @cached_property
    def _jumps(self) -> bool:
        return self._corpus.source.seeks_cheaply()

    def _from(self, sample: int) -> Iterator[Sample]:
        corpus, position = self._corpus, sample * self._unit
        starts = corpus.starts()
        chunk = int(np.searchsorted(starts, position, "right")) - 1
        chunks = corpus.source.chunks(self._recipe.pack, *corpus.places()[chunk].tolist())
        skipped = position - int(starts[chunk])
        return _samples(chunks, self._recipe, self._classes, skipped)


class HubStream(_TextSplit, Stream):
    """A split that is streamed from a Hugging Face data set. Its length is unknown."""

    def __init__(
        self, source: TextSource, collator: Collator, labels: Sequence[str] | None, chosen: slice
    ) -> None:
        super().__init__(collator, labels)
        self._source, self._chosen = source, chosen

    def read(self, reading: Reading, start: int = 0) -> Iterator[Sample]:
        samples = _samples(self._source.chunks(True), self._recipe, self._classes, skipped=0)
        return itertools.islice(samples, self._chosen.start + start, self._chosen.stop)


def _samples(
    chunks: Iterable[tuple[int, Chunk]], recipe: Recipe, classes: dict[str, int], skipped: int
) -> Iterator[Sample]:
    """Yields the chunks' samples.

    `skipped` counts tokens if they are packed, and otherwise rows.
    """
    if not recipe.pack:
        for _, chunk in chunks:
            for row, (tokens, target, _) in zip(
                chunk.rows[skipped:], recipe.documents(chunk)[skipped:], strict=True
            ):
                yield tokens, class_of(target, classes, row.where) if classes else float(target)
            skipped = 0
        return
    waiting, context = np.empty(0, np.int32), recipe.context
    for _, chunk in chunks:
        waiting = np.concatenate([waiting, *(d.tokens for d in recipe.documents(chunk))])[skipped:]
        skipped, used = 0, max(0, len(waiting) - 1) // context * context
        for start in range(0, used, context):
            yield waiting[start : start + context + 1].copy(), 0.0
        waiting = waiting[used:]
    if len(waiting) > 1:
        yield waiting, 0.0
