"""`Logbook`: what `run.log` and `step.log` are given, until it is recorded."""

import re
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import SupportsFloat

import numpy as np
from torch import Tensor

from evenstep.errors import UsageError
from evenstep.media import Media
from evenstep.runs.metrics import Row
from evenstep.train.state import TrainState

Numbers = Mapping[str, SupportsFloat]
"""Logged numbers by name. A tensor among them is not read yet, since a GPU would have to wait."""

_TAKEN = re.compile(
    r"step|samples|tokens|epoch|seconds|train/(loss|lr|grad_norm)|(val|test|train_eval)[^/]*/count"
)
"""The names that tell a row's kind. Evenstep's others depend on the task, and show later."""


class Logbook:
    """Checks and holds logged values. Of those under one name, the last counts."""

    def __init__(self, state: TrainState) -> None:
        self._state = state
        self._numbers: dict[str, SupportsFloat] = {}
        self._media: dict[str, Media] = {}

    def add(self, name: str, value: object) -> None:
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise UsageError(f"log({name!r}, …): the name comes first, and is one line of text.")
        state = self._state
        if isinstance(value, Media):
            self._media[name] = value
        elif _TAKEN.fullmatch(name) or (name in state.metrics and name not in state.logged):
            raise _taken(name)
        elif isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
            self._numbers[name] = value.detach().clone()
        elif isinstance(value, np.ndarray | np.generic) and value.size == 1:
            self.add(name, value.item())
        elif isinstance(value, Real):
            self._numbers[name] = value
        else:
            shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
            raise UsageError(
                f"log({name!r}, …) got a {type(value).__name__}{shape}. Give it one number, or an "
                "evenstep.Image, evenstep.Text or evenstep.Histogram."
            )

    def take(self) -> tuple[Numbers, dict[str, Media]]:
        """Returns the numbers and the media since the last call."""
        taken, self._numbers, self._media = (self._numbers, self._media), {}, {}
        return taken

    def enter(self, numbers: Numbers, step: int, beside: Iterable[str] = ()) -> Row:
        """Notes the numbers in the state, and returns them. `beside` has Evenstep's own names."""
        state = self._state
        row = {name: n if type(n) is int else float(n) for name, n in numbers.items()}
        state.logged |= dict.fromkeys(row, step)
        self.refuse(beside)
        state.metrics.update(row)
        return row

    def refuse(self, own: Iterable[str]) -> None:
        """Refuses any of Evenstep's `own` names that has been logged."""
        if self._state.logged and (clashes := self._state.logged.keys() & own):
            raise _taken(min(clashes))


def _taken(name: str) -> UsageError:
    own = f"probe/{name.rpartition('/')[2]}"
    return UsageError(f"log({name!r}, …): the run records that itself. Take a name such as {own}.")
