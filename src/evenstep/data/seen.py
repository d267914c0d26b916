"""What a run's weights were trained on, so that none of it is ever scored as held out.

A sample counts as trained on if its input was, whatever its label is now. The exception is a
duplicate that the run itself held out: it stays held out, so that unchanged data scores the same.
"""

import json
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from evenstep.data.batches import Indices
from evenstep.data.digests import (
    Digested,
    Digests,
    Flags,
    Passages,
    among,
    count_in,
    inputs_of,
    of_rows,
    paired,
    survive,
)
from evenstep.data.samples import AllSamples, Members
from evenstep.errors import UsageError, listing

_FILE = "seen.npz"
_MOST_CELLS = 2**20
_STOCK_PHRASE = 4
"""A passage that occurs this often, such as a system prompt, tells no text from another."""
_SHORT_PASSAGE, _LONG_PASSAGE = 8, 64

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Seen:
    """The digests of a run's training samples, and of those of the runs that it started from."""

    trained: Arrays = field(default_factory=dict)
    """By scheme."""
    cells: Arrays = field(default_factory=dict)
    """Of the first rows of `trained`, to recognise a table that has lost a column."""
    passages: Arrays = field(default_factory=dict)
    """By whether the text was `packed` or in `rows`, and its thinning."""
    held_out: Arrays = field(default_factory=dict)
    """The run's own val and test samples, by split and scheme."""
    members: Members = field(default_factory=dict)
    """The splits that differ from those that were loaded."""
    fingerprint: str | None = None
    """Of the data that `members` refers to."""
    is_complete: bool = True
    """False if some training data could not be hashed."""

    def extended(self, samples: AllSamples, members: Members) -> "Seen":
        """Returns the record of a run that starts from these weights, and has these splits."""
        changed = {s: m for s, m in members.items() if not np.array_equal(m, samples.members[s])}
        digested, train = samples.digested, members["train"]
        trained, cells, passages = dict(self.trained), dict(self.cells), dict(self.passages)
        held_out = {}
        if digested:
            scheme = digested.scheme
            held_out = {
                f"{split} {scheme}": digested.samples[chosen]
                for split, chosen in members.items()
                if split != "train"
            }
            if not digested.is_packed:
                earlier = trained.get(scheme, _NONE)
                new = train[~among(digested.samples[train], earlier)] if len(earlier) else train
                trained[scheme] = np.concatenate([earlier, digested.samples[new]])
                if digested.cells is not None:
                    kept = cells.get(scheme, digested.cells[:0])
                    room = _MOST_CELLS // kept.shape[1] - len(kept)
                    cells[scheme] = np.concatenate([kept, digested.cells[new[:room]]])
            if text := digested.passages:
                key = f"{'packed' if digested.is_packed else 'rows'} {text.thinning}"
                own, earlier = _passages_in(digested, train), passages.get(key, _NONE)
                passages[key] = np.concatenate([earlier, own[~among(own, earlier)]])
        is_complete = self.is_complete and digested is not None
        return Seen(
            trained, cells, passages, held_out, changed, samples.data.fingerprint, is_complete
        )

    def save(self, folder: Path) -> None:
        groups = {name: value for name, value in vars(self).items() if isinstance(value, dict)}
        index = {
            name: list(value) if name in groups else value for name, value in vars(self).items()
        }
        arrays = (array for group in groups.values() for array in group.values())
        np.savez(folder / _FILE, *arrays, index=json.dumps(index))

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """None if there is no intact record."""
        try:
            with (folder / _FILE).open("rb") as file, np.load(file, allow_pickle=False) as saved:
                arrays = (saved[f"arr_{number}"] for number in range(len(saved) - 1))
                values: Any = {
                    name: {key: next(arrays) for key in value} if isinstance(value, list) else value
                    for name, value in json.loads(saved["index"].item()).items()
                }
            return cls(**values)
        except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
            return None

    def divide(self, samples: AllSamples, may_trade: bool = True) -> Members:
        """Returns splits whose val and test hold no sample that the weights were trained on.

        A holdout that has such samples trades them for unseen ones of train, which keeps its size.
        """
        members, digested = dict(samples.members), samples.digested
        if digested is None:
            return members
        sources = list(members.values())
        if samples.can_trade:
            sources[:2] = [np.concatenate(sources[:2])]
        verdict = self._judge(digested, sources)
        for split in members.keys() - {"train"}:
            own = members[split]
            if split == "val" and may_trade and samples.can_trade:
                members |= self._trade(digested, verdict, members["train"], own)
            else:
                was_held_out = self._were_held_out(digested, own, "val", "test")
                members[split] = own[was_held_out | ~verdict.trained[own]]
        return members

    def _trade(
        self, digested: Digested, verdict: "_Verdict", train: Indices, val: Indices
    ) -> Members:
        pool = np.concatenate([val, train])
        is_val, was_val = (
            np.arange(len(pool)) < len(val),
            self._were_held_out(digested, pool, "val"),
        )
        passes = is_val & ~verdict.trained[pool]
        is_fit = was_val | ~verdict.familiar[pool] | (passes & digested.is_packed)
        if not is_fit.any():
            is_fit = passes
        if is_fit[is_val].all():
            return {}
        # The earlier run's val comes first, so that the scores of the two can be compared.
        order = np.lexsort((~verdict.was_val[pool], ~was_val))
        chosen = np.sort(pool[order[is_fit[order]][: len(val)]])
        vacated, train = np.flatnonzero(np.isin(train, chosen)), train.copy()
        train[vacated] = np.setdiff1d(val, chosen)[: len(vacated)]
        return {"train": train, "val": chosen}

    def _were_held_out(self, digested: Digested, numbers: Indices, *splits: str) -> Flags:
        """Flags as many copies of each sample as the run held out, the first ones."""
        held = [self.held_out.get(f"{split} {digested.scheme}", _NONE) for split in splits]
        digests = digested.samples[numbers]
        order = np.argsort(digests, kind="stable")
        copy_number = np.empty(len(order), np.int64)
        copy_number[order] = np.arange(len(order)) - digests[order].searchsorted(digests[order])
        return copy_number < count_in(digests, np.concatenate(held))

    def _judge(self, digested: Digested, sources: list[Indices]) -> "_Verdict":
        trained, familiar, was_val = np.zeros((3, len(digested.samples)), bool)
        for own, known, val in self._comparable(digested):
            inputs = inputs_of(known)
            is_known = among(inputs_of(own), inputs)
            familiar |= is_known
            was_val |= among(inputs_of(own), inputs_of(val))
            # Where most new samples repeat a known input, as with a few columns of categories,
            # only a sample that is one of its kind can be recognised.
            repeats = among(inputs_of(val), inputs) if len(val) else count_in(inputs, inputs) > 1
            trained |= count_in(own, known) == 1 if repeats.mean() >= 0.5 else is_known
        for key, known in self.passages.items():
            kind, thinning = key.split()
            if (text := digested.passages) and (digested.is_packed or kind == "packed"):
                text = _thinned(text, int(thinning), len(trained))
                overlap = _overlap(text, known, sources, digested.is_packed)
                trained, familiar = trained | overlap[0], familiar | overlap[0] | overlap[1]
        return _Verdict(trained, familiar, was_val)

    def _comparable(self, digested: Digested) -> Iterator[tuple[Digests, Digests, Digests]]:
        """Yields the samples' digests in a scheme, with the run's trained and val ones."""
        for scheme, known in self.trained.items():
            val = self.held_out.get(f"val {scheme}", _NONE)
            if scheme == digested.scheme and not digested.is_packed:
                yield digested.samples, known, val
            elif scheme in self.cells and digested.cells is not None:
                theirs, ours = json.loads(scheme), json.loads(digested.scheme)
                shared = [column for column in theirs if column in ours]
                if 2 * len(shared) < len(theirs):  # It is another table.
                    continue
                own = of_rows(digested.cells[:, [ours.index(column) for column in shared]])
                own = paired(own, digested.samples)
                if shared == theirs:
                    yield own, known, val
                    continue
                some = of_rows(self.cells[scheme][:, [theirs.index(column) for column in shared]])
                some = paired(some, known[: len(some)])
                if len(some) < len(known) and (count_in(own, some) == 1).any():
                    raise UsageError(
                        "The weights were trained on rows of this table, but in so large a table "
                        "they cannot be recognised without the inputs "
                        f"{listing((c for c in theirs if c not in ours), 5)}. Keep those as they "
                        "were, or start without init.path."
                    )
                yield own, some, _NONE


class _Verdict(NamedTuple):
    trained: Flags
    """The samples that must not be scored."""
    familiar: Flags
    """Also those that resemble a trained one by chance, and are not picked for a holdout."""
    was_val: Flags


_NONE: Digests = np.empty(0, np.uint64)


def shared_between(digested: Digested, members: Members, first: str, second: str) -> int:
    """Counts the samples of `second` whose input, or most of whose text, is in `first`."""
    if digested.is_packed and (text := digested.passages):
        size = len(digested.samples)
        text = _thinned(text, 0, size)
        is_hit = among(text.digests, _passages_in(digested, members[first]))
        shares = _share(text, is_hit, size)
        return int((shares[members[second]] > 0.5).sum())
    inputs = inputs_of(digested.samples)
    return int(among(inputs[members[second]], inputs[members[first]]).sum())


def _overlap(
    text: Passages, known: Digests, sources: list[Indices], is_packed: bool
) -> tuple[Flags, Flags]:
    """Flags the samples that hold trained text, and those that hold any known passage."""
    size, counts = sum(map(len, sources)), count_in(text.digests, known)
    is_hit = (counts > 0) & (counts < _STOCK_PHRASE)
    share = _share(text, is_hit, size)
    trained = (share > 0.5) | (_share(text, is_hit & (text.lengths >= _LONG_PASSAGE), size) > 0)
    if is_packed and not text.thinning:
        # An edit changes the passage that it lies in, so its neighbours have to tell.
        is_telling = is_hit & (text.lengths >= _SHORT_PASSAGE)
        is_hit[1:] |= is_telling[:-1]
        is_hit[:-1] |= is_telling[1:]
    is_touched = _share(text, is_hit, size) > 0.05
    for part in sources:
        # A short match is chance in a new text, but not in one that is largely known.
        trained[part] |= is_touched[part] & (share[part].mean() > 0.25)
    return trained, _share(text, counts > 0, size) > 0.05


def _passages_in(digested: Digested, numbers: Indices) -> Digests:
    text = digested.passages
    assert text
    before = np.cumsum(np.bincount(numbers + 1, minlength=len(digested.samples) + 1))
    return text.digests[before[text.last + 1] > before[text.first]]


def _thinned(text: Passages, thinning: int, size: int) -> Passages:
    """Of a thinned text, each passage also stands for those between it and its neighbours."""
    thinning = max(thinning, text.thinning)
    text = text.take(survive(text.digests, thinning))
    if not thinning or not len(text.digests):
        return text
    text = text.take(text.lengths >= np.median(text.lengths))  # Short ones match by chance.
    first = np.minimum(text.first, np.append(0, text.last[:-1]))
    last = np.maximum(text.last, np.append(text.first[1:], size - 1))
    return Passages(text.digests, text.lengths, first, last, thinning)


def _share(text: Passages, flagged: Flags, size: int) -> NDArray[np.float64]:
    """Returns for each of `size` samples how much of its text lies in flagged passages."""

    def total(lengths: NDArray[np.int64]) -> NDArray[np.float64]:
        changes = np.bincount(text.first, lengths, size + 1)
        return np.cumsum(changes - np.bincount(text.last + 1, lengths, size + 1))[:size]

    return np.asarray(total(text.lengths * flagged) / total(text.lengths).clip(min=1))
