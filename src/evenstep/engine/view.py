"""`ModelView`: the model as a user's own step or callback sees it, the same on any layout."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from evenstep.engine.parameters import TrainedTensors
from evenstep.errors import UsageError, listing
from evenstep.parallel.model import ParallelModel


class ModelView:
    """Shows a user's code the whole plain model, and takes back what that changes.

    Under FSDP this gathers the weights and gradients, so it is done only for code that has asked
    for the model. From then on it is always done, since such code may keep the parameters.
    """

    def __init__(self, model: ParallelModel, trained: TrainedTensors) -> None:
        self._model, self._trained = model, trained
        self._depth, self._is_wanted, self._is_open = 0, False, False
        self._frozen = {n for n, p in model.module.named_parameters() if not p.requires_grad}

    @property
    def model(self) -> nn.Module:
        """The user's own module."""
        parallel = self._model.dims.parallel
        for key in ("tensor", "pipeline", "expert", "context"):
            if (degree := getattr(parallel, key)) > 1:
                raise UsageError(
                    f"A callback asks for run.model, and under parallel.{key}={degree} no device "
                    "has the whole model. Use parallel=ddp, zero or fsdp without it."
                )
        self._is_wanted = True
        self._open()
        return self._model.model

    @property
    def has_been_shown(self) -> bool:
        return self._is_wanted

    @contextmanager
    def showing(self) -> Iterator[None]:
        """Encloses a user's code. After an error the run ends, and nothing is taken back."""
        self._depth += 1
        self._open()
        yield
        self._depth -= 1
        if not self._depth:
            self._close()

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Encloses the engine's work that a user's code has called for."""
        depth, self._depth = self._depth, 0
        self._close()
        yield
        self._depth = depth
        self._open()

    def _open(self) -> None:
        if self._is_wanted and self._depth and not self._is_open:
            self._is_open = True
            if self._model.gathered:
                self._model.gathered.open()

    def _close(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        if self._model.gathered:
            self._model.gathered.close()
        self._trained.take_edits()
        parameters = self._model.module.named_parameters() if self._frozen else ()
        if thawed := [name for name, p in parameters if p.requires_grad and name in self._frozen]:
            raise UsageError(
                f"{listing(thawed, 4)} got requires_grad, but was frozen when the optimizer was "
                "built, and would not be trained. Leave it trainable, and turn requires_grad off "
                "in on_start until its time comes."
            )
