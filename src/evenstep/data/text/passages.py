"""Cutting text into passages by its content, so that an edit changes only those that it touches."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from evenstep.data.digests import Passages, mix, of_texts, survive
from evenstep.data.text.tokenizers import Tokenizer, Tokens

_GRAM = 8
_ONE_IN_32 = np.uint32(2**27)
_FACTORS = {1: 0x9E3779B1, 2: 0x85EBCA77, 4: 0xC2B2AE3D}
_MOST_PASSAGES = 2**19
_NEWLINES = ("\n", "Ċ", "<0x0A>")
"""As characters, byte-level BPE and SentencePiece write it."""


class PassageCutter:
    """Cuts after each line and document, and within a line about every 32 tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._found = tokenizer, [np.empty((0, 3), np.int64)]
        self._count, self.thinning = 0, 0

    def add(self, tokens: Tokens, lengths: Sequence[int], start: int, by_row: bool) -> None:
        """Takes documents of these `lengths`, which begin at the token or the row `start`."""
        if not len(tokens):
            return
        ids, ends = tokens ^ tokens >> 31, np.cumsum(lengths)  # Undoes the ~ of unlearnt tokens.
        codes, breaks = self._tables
        is_last = breaks.take(ids)
        is_last[ends - 1] = True
        grams = _grams(codes.take(ids), np.flatnonzero(is_last[:-1]) + 1)
        starts = np.append(0, np.flatnonzero((is_last | (grams < _ONE_IN_32))[:-1]) + 1)
        sizes = np.diff(starts, append=len(ids))
        sums = np.add.reduceat(grams, starts, dtype=np.uint32).astype(np.int64)
        digests = mix(sums | sizes << 32)
        places = start + (ends.searchsorted(starts, "right") if by_row else starts)
        found = np.stack([digests.view(np.int64), places, sizes], axis=1)
        self._found.append(found[survive(digests, self.thinning)])
        self._count += len(self._found[-1])
        while self._count > _MOST_PASSAGES:
            self.thinning += 1
            found = self.found()
            self._found = [found[survive(found[:, 0].view(np.uint64), self.thinning)]]
            self._count = len(self._found[0])

    def found(self) -> NDArray[np.int64]:
        """Returns a row for each passage: its digest, its place and its length."""
        return np.concatenate(self._found)

    @cached_property
    def _tables(self) -> tuple[NDArray[np.uint32], NDArray[np.bool_]]:
        """A code for each token that does not depend on its id, and whether it ends a line."""
        # A line is the same whether a newline or the end of its document follows it.
        names = [
            "\n" if name in _NEWLINES or token == self._tokenizer.end else name
            for token, name in enumerate(self._tokenizer.names)
        ]
        return of_texts(names).astype(np.uint32), np.array([n.endswith(_NEWLINES) for n in names])


def placed(found: NDArray[np.int64], thinning: int, context: int | None) -> Passages:
    """Says which samples the passages lie in. Packed text has a `context`."""
    digests, places, lengths = found.T
    first, last = places, places
    if context:  # A window is scored on the tokens that follow its first.
        first, last = (places - 1).clip(0) // context, (places + lengths - 2).clip(0) // context
    return Passages(digests.view(np.uint64), lengths, first, last, thinning)


def _grams(codes: NDArray[np.uint32], line_starts: NDArray[np.int64]) -> NDArray[np.uint32]:
    """Hashes each token with the seven before it, but with none of the line before."""
    grams = codes.copy()
    for shift, factor in _FACTORS.items():
        grams[shift:] += grams[:-shift] * np.uint32(factor)
    starts = np.append(0, line_starts)
    for place in reversed(range(_GRAM - 1)):  # Where a line is shorter, the next one's values win.
        early = starts[: starts.searchsorted(len(codes) - place)] + place
        grams[early] = codes[early] * np.uint32(2 * place + 1)
    grams ^= grams >> np.uint32(15)
    grams *= np.uint32(_FACTORS[1])
    return grams
