"""The names behind the numbers that a model sees and predicts."""

from typing import NamedTuple


class Meaning(NamedTuple):
    """What one place in a tensor stands for: a class, a token, a category or a column."""

    name: str
    qualifier: object = None
    """Whatever else has to agree for two places to mean the same, such as a column's scale."""


def following_labels(
    own: tuple[str, ...], earlier: tuple[str, ...] | None, extends: bool
) -> tuple[str, ...]:
    """Returns an earlier run's classes if they are the same, or if it `extends`, cover `own`."""
    if earlier and (set(own) <= set(earlier) if extends else set(own) == set(earlier)):
        return earlier
    return own
