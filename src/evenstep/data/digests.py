"""Digests that recognise a sample wherever it stands, and however it is scaled or numbered.

They are stored with runs, so a change to how they are computed needs a new `Digested.scheme`.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Digests = NDArray[np.uint64]
Flags = NDArray[np.bool_]

_TARGET_MASK = np.uint64(2**20 - 1)
_BLOCK = 2**16
"""Numbers that are hashed at a time, so that they stay in the processor's cache."""


@dataclass(frozen=True)
class Passages:
    """Short stretches of text that are cut by content, and so survive a shift of the windows."""

    digests: Digests
    lengths: NDArray[np.int64]
    first: NDArray[np.int64]
    last: NDArray[np.int64]
    """With `first`, the samples that each passage reaches into."""
    thinning: int
    """Of a long text, only the digests that begin with this many zero bits are kept."""

    def take(self, chosen: Flags) -> Self:
        spans = self.lengths[chosen], self.first[chosen], self.last[chosen]
        return type(self)(self.digests[chosen], *spans, self.thinning)


@dataclass(frozen=True)
class Digested:
    """The digests of a data set's samples."""

    scheme: str
    """Names what was hashed. Only digests of one scheme can be compared."""
    samples: Digests
    """Each sample's digest: the input's in the upper bits, and the target's in the lower ones."""
    cells: NDArray[np.uint32] | None = None
    """For a table, a digest of each cell, with the columns in the order that `scheme` lists."""
    passages: Passages | None = None
    is_packed: bool = False
    """Whether `samples` only number the windows of a text, which `passages` recognise."""

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Returns the digests of several data sets, one after the other."""
        head, samples = parts[0], np.concatenate([part.samples for part in parts])
        cells = [part.cells for part in parts if part.cells is not None]
        starts = np.cumsum([0, *(len(part.samples) for part in parts)])
        texts = [(p.passages, start) for p, start in zip(parts, starts, strict=False) if p.passages]
        passages = None
        if texts:
            passages = Passages(
                np.concatenate([text.digests for text, _ in texts]),
                np.concatenate([text.lengths for text, _ in texts]),
                np.concatenate([text.first + start for text, start in texts]),
                np.concatenate([text.last + start for text, start in texts]),
                max(text.thinning for text, _ in texts),
            )
            passages = passages.take(survive(passages.digests, passages.thinning))
        all_cells = np.concatenate(cells) if cells else None
        return cls(head.scheme, samples, all_cells, passages, head.is_packed)


def survive(digests: Digests, thinning: int) -> Flags:
    """Flags the digests that are kept at this degree of thinning."""
    return digests <= np.uint64((2**64 - 1) >> thinning)


def paired(inputs: Digests, targets: Digests) -> Digests:
    """Returns the digests of samples. A corrected target leaves the upper bits as they were."""
    return inputs & ~_TARGET_MASK | targets & _TARGET_MASK


def inputs_of(samples: Digests) -> Digests:
    return samples & ~_TARGET_MASK


def mix(values: NDArray[Any]) -> Digests:
    """Scrambles each number with the finaliser of SplitMix64."""
    mixed = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def of_texts(texts: Iterable[str]) -> Digests:
    encoded = (text.encode(errors="surrogatepass") for text in texts)
    digests = b"".join(hashlib.blake2s(raw, digest_size=8).digest() for raw in encoded)
    return np.frombuffer(digests, np.uint64)


def of_rows(numbers: NDArray[Any]) -> Digests:
    """Returns a digest for each row of a matrix of whole numbers."""
    places, step = mix(np.arange(numbers.shape[1])), max(1, _BLOCK // max(1, numbers.shape[1]))
    digests = np.empty(len(numbers), np.uint64)
    for start in range(0, len(numbers), step):
        block = numbers[start : start + step].astype(np.uint64) ^ places
        digests[start : start + step] = mix(block).sum(1)
    return digests


def of_bytes(rows: NDArray[np.uint8]) -> Digests:
    """Returns a digest for each row of a contiguous matrix of bytes."""
    return of_rows(rows.view(f"u{np.gcd(rows.shape[1], 8)}"))


def among(digests: Digests, known: Digests) -> Flags:
    return count_in(digests, known) > 0


def count_in(digests: Digests, known: Digests) -> NDArray[np.int64]:
    """Returns how often each digest occurs in `known`."""
    # Looked up in sorted order, which is several times as fast for millions.
    known, order = np.sort(known), np.argsort(digests)
    ordered, counts = digests[order], np.empty(len(digests), np.int64)
    counts[order] = known.searchsorted(ordered, "right") - known.searchsorted(ordered, "left")
    return counts
