"""`Task`, the base class of the built-in tasks and of `task=custom`."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from evenstep.protocols import Total

if TYPE_CHECKING:
    from evenstep.train.trainer import Step


class Task(ABC):
    """What a step computes, and how a model is scored. It knows nothing of ranks or precision."""

    metric_names: tuple[str, ...] | None = None
    """The names that `summarize` gives. None if only measuring a batch reveals them."""
    takes_parts = False
    """Whether the loss can be taken on some of the positions, and on logits split by class."""

    def step(self, step: "Step") -> None:
        """Trains on one global batch."""
        step.backward()
        step.update()

    @abstractmethod
    def loss(self, output: Any, target: Any) -> Total:
        """Returns a micro-batch's summed loss, and the weight that it is a sum over."""

    def measure(self, output: Any, target: Any) -> dict[str, Total]:
        """Returns a micro-batch's sums for evaluation: the loss, and what `summarize` needs."""
        return {"loss": self.loss(output, target)}

    def summarize(self, means: dict[str, Any]) -> dict[str, float]:
        """Returns a split's metrics, from the means of what `measure` gave."""
        return means
