"""Tokenises a source once, and keeps its tokens and digests in the cache."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenstep.cache import cached
from evenstep.data.digests import Digests, Passages, mix, of_texts, survive
from evenstep.data.text.recipe import Document, Recipe
from evenstep.data.text.source import TextSource
from evenstep.data.text.tokenizers import Tokenizer, Tokens
from evenstep.errors import UsageError

log = logging.getLogger(__name__)


# Cutting text into passages by its content, so that an edit changes only those that it touches.


_GRAM = 8
_ONE_IN_32 = np.uint32(2**27)
_FACTORS = {1: 0x9E3779B1, 2: 0x85EBCA77, 4: 0xC2B2AE3D}
_MOST_PASSAGES = 2**19
_NEWLINES = ("\n", "Ċ", "<0x0A>")
"""A newline as characters, byte-level BPE and SentencePiece write it."""


class PassageCutter:
    """Cuts text into passages: after each line and document, and about every 32 tokens."""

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
        """Returns for each token a code that does not depend on its id, and if it ends a line."""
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


# One pass over a source, remembered in the cache: its tokens, or for a stream where they are.


_FORMAT = 2
_MOST_LABELS = 10_000


@dataclass
class Census:
    """The counts and labels that one pass over a source has found."""

    tokens: int = 0
    rows: int = 0
    cut: int = 0
    unlearnt: int = 0
    """Rows that are left without any token to learn."""
    labels: dict[str, int] = field(default_factory=dict)
    """The labels, numbered as they first appear."""
    notes: list[str] = field(default_factory=list)
    digest: str = ""
    thinning: int = 0
    """As in `Passages`."""


@dataclass(frozen=True)
class Corpus:
    """A tokenised source in the cache: its tokens, or for a stream where its chunks are."""

    source: TextSource
    recipe: Recipe
    folder: Path
    census: Census

    @property
    def size(self) -> int:
        """Returns the number of samples. A packed one shares its last token with the next."""
        census, recipe = self.census, self.recipe
        return max(0, -(-(census.tokens - 1) // recipe.context)) if recipe.pack else census.rows

    def tokens(self) -> NDArray[Any]:
        return self._mapped("tokens", _token_type(self.recipe))

    def ends(self) -> NDArray[np.int64]:
        """Returns where each row ends in `tokens`."""
        return self._mapped("ends", np.int64)

    def targets(self) -> NDArray[np.float64]:
        return self._mapped("targets", np.float64)

    def places(self) -> NDArray[np.int64]:
        """Returns for each chunk its file's number, its offset and its line."""
        return self._mapped("places", np.int64).reshape(-1, 3)

    def starts(self) -> NDArray[np.int64]:
        """Returns for each chunk how many tokens come before it if packed, and otherwise rows."""
        return self._mapped("starts", np.int64)

    def row_digests(self) -> Digests:
        """Returns the digest of each row. There are none if the text is packed."""
        return self._mapped("rows", np.uint64)

    def passages(self) -> Passages:
        found = self._mapped("passages", np.int64).reshape(-1, 3)
        context = self.recipe.context if self.recipe.pack else None
        return placed(np.asarray(found), self.census.thinning, context)

    def notes(self) -> Iterator[str]:
        census, name = self.census, self.source.name
        yield from census.notes
        if census.cut:
            yield (
                f"{census.cut:,} of the {census.rows:,} rows of {name} are longer than "
                f"data.context={self.recipe.context}, and are cut there."
            )
        if census.unlearnt:
            yield f"{census.unlearnt:,} of the rows of {name} have no token left to learn."

    def _mapped(self, name: str, dtype: Any) -> NDArray[Any]:
        file = self.folder / name
        return np.memmap(file, dtype, "r") if file.stat().st_size else np.empty(0, dtype)


def scan(source: TextSource, recipe: Recipe, keeps_tokens: bool) -> Corpus:
    """Returns a source's corpus from the cache, and tokenises the source if it is not there."""

    def fill(folder: Path) -> dict[str, Any]:
        if source.is_large:
            log.info(
                "%s %s. This is done once.",
                "Tokenising" if keeps_tokens else "Counting",
                source.name,
            )
        return asdict(_write(source, recipe, folder, keeps_tokens))

    folder, census = cached("text", [_FORMAT, source.identity, recipe.key, keeps_tokens], fill)
    corpus = Corpus(source, recipe, folder, Census(**census))
    if not corpus.size or corpus.census.unlearnt == corpus.census.rows:
        cause = (
            f"no answer starts within data.context={recipe.context}"
            if corpus.census.cut
            else "it is empty"
        )
        raise UsageError(f"{source.setting} has nothing to learn: {cause}.")
    return corpus


def _write(source: TextSource, recipe: Recipe, folder: Path, keeps_tokens: bool) -> Census:
    census, names = Census(), ("tokens", "ends", "targets", "places", "starts", "rows")
    cutter = PassageCutter(recipe.tokenizer)
    digests = {name: hashlib.sha256() for name in names[: 1 if recipe.pack else 3]}
    files = {name: (folder / name).open("wb") for name in names}
    try:
        for number, chunk in source.chunks(recipe.pack):
            census.notes += chunk.notes
            if not (documents := recipe.documents(chunk)):
                continue
            lengths = [len(document.tokens) for document in documents]
            tokens = np.concatenate([document.tokens for document in documents])
            arrays = {
                "tokens": tokens.astype(_token_type(recipe)),
                "ends": census.tokens + np.cumsum(lengths, dtype=np.int64),
                "targets": np.array([_target(document, census) for document in documents]),
                "places": np.array([number, chunk.offset, chunk.line], np.int64),
                "starts": np.array([census.tokens if recipe.pack else census.rows], np.int64),
            }
            for name, digest in digests.items():
                digest.update(arrays[name].data)
            for name in digests if keeps_tokens else ("places", "starts"):
                files[name].write(arrays[name].data)
            if not recipe.pack:
                files["rows"].write(recipe.digests(chunk).data)
            if not recipe.form.is_labelled:
                start = census.tokens if recipe.pack else census.rows
                cutter.add(tokens, lengths, start, by_row=not recipe.pack)
            census.tokens, census.rows = census.tokens + len(tokens), census.rows + len(documents)
            census.cut += sum(document.is_cut for document in documents)
            if not recipe.pack and not recipe.form.is_labelled:
                census.unlearnt += sum(not (d.tokens[1:] >= 0).any() for d in documents)
    finally:
        for file in files.values():
            file.close()
    cutter.found().tofile(folder / "passages")
    census.thinning = cutter.thinning
    parts = [*(digest.hexdigest() for digest in digests.values()), *census.labels]
    census.digest = hashlib.sha256(repr(parts).encode()).hexdigest()
    return census


def _target(document: Document, census: Census) -> float:
    if not isinstance(document.target, str):
        return document.target
    if len(census.labels) > _MOST_LABELS:
        raise UsageError(
            f"data.target has over {_MOST_LABELS:,} different values. Choose another column, or "
            "use task=regression."
        )
    return float(census.labels.setdefault(document.target, len(census.labels)))


def _token_type(recipe: Recipe) -> Any:
    return np.int16 if recipe.tokenizer.size <= 2**15 else np.int32
