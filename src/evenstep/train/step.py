"""`Step`: one global batch, as a task's `step` gets it."""

from typing import TYPE_CHECKING

from evenstep.data.loader import StepBatch
from evenstep.engine.engine import PendingResult

if TYPE_CHECKING:
    from evenstep.train.trainer import Trainer


class Step:
    """One global batch, as `Task.step` gets it. It hides accumulation, ranks and precision."""

    result: PendingResult
    """Set by `update`."""

    def __init__(self, trainer: "Trainer", batch: StepBatch, lr: float) -> None:
        self.number = trainer.state.step
        """The steps done before this one."""
        self._engine, self._hooks = trainer.engine, trainer.hooks
        self._task = trainer.experiment.task
        self._micro_batches, self._lr = batch.micro_batches, lr
        self._engine.begin_step(self.number)

    def take(self) -> PendingResult:
        """Lets the task train on this batch."""
        self._task.step(self)
        return self.result

    def backward(self) -> None:
        """Computes the gradient of the loss over the whole global batch."""
        self._engine.backward(self._micro_batches)

    def update(self) -> None:
        """Clips the gradients, steps the optimizer at the scheduled rate, and clears them."""
        self._hooks.before_update()
        self.result = self._engine.update(self._lr)
