"""Finds what text files can be read as but probably do not mean. See `table/doubts.py`."""

from collections.abc import Iterable

import numpy as np

from evenstep.config.text import Text
from evenstep.data.text.corpus import Corpus
from evenstep.data.text.source import TextSource


def find_objections(
    settings: Text, sources: Iterable[TextSource], train: Corpus | None
) -> tuple[str, ...]:
    """Returns a message for each missing header, and for classes that look like quantities."""
    objections = [message for source in sources for message in source.objections()]
    if train and train.recipe.form.kind == "classification" and not settings.categorical:
        objections += _class_objections(train)
    return tuple(objections)


def _class_objections(train: Corpus) -> list[str]:
    from evenstep.data.table.doubts import class_objections

    name, labels = train.recipe.form.answer or "", train.census.labels
    if hasattr((getattr(train.source.hub, "features", None) or {}).get(name), "names"):
        return []  # The data set declares its classes.
    counts = np.bincount(train.targets().astype(int), minlength=len(labels))
    if not counts.any():  # A stream keeps no targets, so its rows are shared out evenly.
        counts = np.bincount(np.arange(train.census.rows) % len(labels))
    return class_objections(name, dict(zip(labels, counts.tolist(), strict=True)))
