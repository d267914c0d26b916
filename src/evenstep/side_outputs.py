"""What a model tells the engine besides its output: auxiliary losses, and numbers to log.

Each is a tensor with one value for each sample of the micro-batch. A sample weighs as much as it
has targets, so that the step's mean is the same on any layout. Outside of training, and while a
block is recomputed, the calls do nothing.
"""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Self

from torch import Tensor


@dataclass
class SideOutputs:
    """Collects the auxiliary losses and metrics of one forward pass."""

    counted: int | None
    """The leading samples that count. The rest is padding."""
    rows: int = 0
    """The samples with that padding, if there is any."""
    losses: list[Tensor] = field(default_factory=list)
    metrics: list[tuple[str, Tensor]] = field(default_factory=list)

    def __enter__(self) -> Self:
        """Collects what the model gives from now on."""
        self._token = _CURRENT.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _CURRENT.reset(self._token)


_CURRENT: ContextVar[SideOutputs | None] = ContextVar("side_outputs", default=None)


def add_loss(per_sample: Tensor) -> None:
    """Adds a loss to train on. The sum of all such losses is logged as `train/aux_loss`."""
    if outputs := _CURRENT.get():
        outputs.losses.append(per_sample)


def add_metric(name: str, per_sample: Tensor) -> None:
    """Logs the mean over the step's calls as `train/<name>`."""
    if outputs := _CURRENT.get():
        outputs.metrics.append((name, per_sample.detach()))


def counted_samples() -> int | None:
    """Returns the samples that count in the forward pass under way, if one is."""
    return outputs.counted if (outputs := _CURRENT.get()) else None


def counted_share() -> float:
    """Returns the share of the pass under way that is no padding. It is 0 for a dummy batch."""
    outputs = _CURRENT.get()
    if not outputs or outputs.counted is None:
        return 1.0
    return outputs.counted / (outputs.rows or outputs.counted or 1)


def for_recomputation() -> SideOutputs:
    """Returns a collector that nothing reads, for the same samples as the pass under way."""
    outputs = _CURRENT.get()
    return SideOutputs(outputs.counted, outputs.rows) if outputs else SideOutputs(None)
