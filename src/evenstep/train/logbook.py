"""`Logbook`: what `run.log` and `step.log` are given, until it is recorded."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, SupportsFloat

import numpy as np
from torch import Tensor

from evenstep.errors import UsageError
from evenstep.runs.metrics import Row
from evenstep.train.state import TrainState

Numbers = Mapping[str, SupportsFloat]
"""Logged numbers by name. A tensor among them is not read yet, since a GPU would have to wait."""

_TAKEN = frozenset(
    ("step", "samples", "tokens", "epoch", "seconds", "train/loss", "train/lr", "train/grad_norm")
) | {f"{split}/{name}" for split in ("val", "test") for name in ("loss", "count")}


class Logbook:
    """Checks and holds logged values. Of those under one name, the last counts."""

    def __init__(self, state: TrainState) -> None:
        self._state = state
        self._numbers: dict[str, SupportsFloat] = {}
        self._media: dict[str, Any] = {}

    def add(self, name: str, value: object) -> None:
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise UsageError(f"log({name!r}, …): the name comes first, and is one line of text.")
        if name in _TAKEN or (name in self._state.metrics and name not in self._state.logged):
            raise _taken(name)
        if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
            self._numbers[name] = value.detach().clone()
        elif isinstance(value, np.ndarray | np.generic) and value.size == 1:
            self.add(name, value.item())
        elif isinstance(value, Real):
            self._numbers[name] = value
        elif any(kind.__module__ == "evenstep.media" for kind in type(value).__mro__):
            self._media[name] = value
        else:
            shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
            raise UsageError(
                f"log({name!r}, …) got a {type(value).__name__}{shape}. Give it one number, or an "
                "evenstep.Image, evenstep.Text or evenstep.Histogram."
            )

    def take(self) -> tuple[Numbers, dict[str, Any]]:
        """Returns the numbers and the media since the last call."""
        taken, self._numbers, self._media = (self._numbers, self._media), {}, {}
        return taken

    def enter(self, numbers: Numbers, step: int, beside: Iterable[str] = ()) -> Row:
        """Notes the numbers in the state, and returns them. `beside` has Evenstep's own names."""
        state = self._state
        row = {name: n if type(n) is int else float(n) for name, n in numbers.items()}
        state.logged |= dict.fromkeys(row, step)
        if clashes := state.logged and state.logged.keys() & beside:
            raise _taken(min(clashes))
        state.metrics.update(row)
        return row


def _taken(name: str) -> UsageError:
    own = f"probe/{name.rpartition('/')[2]}"
    return UsageError(f"log({name!r}, …): the run records that itself. Take a name such as {own}.")
