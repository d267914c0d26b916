"""Finding the same files or samples in two splits."""

import glob
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from evenstep.config.files import FileData
from evenstep.data.samples import AllSamples, Members
from evenstep.data.seen import shared_between
from evenstep.data.splits import size_of


def copies_of_train(samples: AllSamples) -> Iterator[str]:
    """Yields an objection to a test_path that is the training data, or a copy of it.

    To validate on the training data is a way to see whether a model can fit it at all.
    """
    settings, splits = samples.settings, samples.data.splits
    if not isinstance(settings, FileData) or not settings.test_path or "test" not in splits:
        return
    source, whole = (
        settings.test_path,
        ["train"] + ["val"] * ("val" in splits and not settings.val_path),
    )
    is_same = source == settings.path or _places(source) == _places(settings.path) != set()
    if is_same or any(_is_copy(samples, "test", of) for of in (["train"], whole)):
        yield (
            f"data.test_path={source} is {'' if is_same else 'a copy of '}the training data, so "
            "its scores would not be held out. Name other data, or leave it out."
        )


def overlaps(samples: AllSamples, members: Members) -> Iterator[str]:
    """Yields a note for each two splits of a user's files that have samples in common."""
    if not isinstance(samples.settings, FileData) or len(members) < 2:
        return
    if digested := samples.digested:
        for first, second in itertools.combinations(members, 2):
            if count := shared_between(digested, members, first, second):
                yield (
                    f"{count:,} of the {len(members[second]):,} {second} samples "
                    f"{'is' if count == 1 else 'are'} also in {first}."
                )


def _places(source: str) -> set[Path]:
    found = [source] if Path(source).exists() else glob.glob(source, recursive=True)  # noqa: PTH207
    return {Path(match).resolve() for match in found}


def _is_copy(samples: AllSamples, split: str, of: list[str]) -> bool:
    splits = samples.data.splits
    # The sizes come first, so that a start hashes nothing unless they are equal.
    if size_of(splits[split]) != sum(size_of(splits[name]) or 0 for name in of):
        return False
    if (digested := samples.digested) is None:
        return False
    if digested.is_packed:
        return getattr(splits[split], "fingerprint", 0) == getattr(
            splits["train"], "fingerprint", 1
        )
    own = digested.samples[samples.members[split]]
    trained = digested.samples[np.concatenate([samples.members[name] for name in of])]
    return np.array_equal(np.sort(own), np.sort(trained))
