"""`Callback`, whatever watches or steers a run, and the calling of its hooks."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from evenstep.runs.metrics import Row
from evenstep.runs.result import Ending
from evenstep.train.state import TrainState

if TYPE_CHECKING:
    from evenstep.train.trainer import Trainer


class Callback:
    """Watches or steers a run. Every hook is optional, and one that is left out costs nothing.

    What a callback must remember through a resume is in `run.state`, which each checkpoint holds.
    """

    def on_start(self, run: "Trainer") -> None:
        """Runs at each attempt, once the model is restored."""

    def before_step(self, run: "Trainer") -> None:
        """Runs before a step's batch is fetched."""

    def before_update(self, run: "Trainer") -> None:
        """Runs when the gradients are whole, but not yet clipped or corrected to the mean's."""

    def after_step(self, run: "Trainer") -> None:
        """Runs once a step, after its update. A GPU may still be working on that."""

    def after_result(self, run: "Trainer", row: Row, is_logged: bool) -> None:
        """Runs when a step's loss has been read, which on a GPU is one step later."""

    def after_eval(self, run: "Trainer", metrics: Row) -> None:
        """Runs after each validation, and after the test."""

    def before_save(self, run: "Trainer") -> None:
        """Runs before a checkpoint is committed, to write what must reach the disk before it."""

    def after_save(self, run: "Trainer", saved: TrainState) -> None:
        """Runs on the main rank after the commit. By then training may be further than `saved`."""

    def on_end(self, run: "Trainer") -> None:
        """Runs when the run finishes, and not when it pauses, diverges or fails."""

    def on_exit(self, ending: Ending | None) -> None:
        """Runs last, however the attempt ends. Without an `ending`, the run is being discarded."""


class Hooks:
    """Calls each hook on the callbacks that have it, in their order."""

    def __init__(self, callbacks: Sequence[Callback], run: "Trainer") -> None:
        def hook(name: str) -> Callable[..., None]:
            default = getattr(Callback, name)
            own = [getattr(c, name) for c in callbacks if getattr(type(c), name) is not default]

            def call(*arguments: Any) -> None:
                for method in own:
                    method(run, *arguments)

            return call

        self.on_start = hook("on_start")
        self.before_step = hook("before_step")
        self.before_update = hook("before_update")
        self.after_step = hook("after_step")
        self.after_result = hook("after_result")
        self.after_eval = hook("after_eval")
        self.before_save = hook("before_save")
        self.after_save = hook("after_save")
        self.on_end = hook("on_end")
