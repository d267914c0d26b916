"""Early stopping and the plateau, which steer a run by its validations, on every rank."""

import math
from typing import TYPE_CHECKING

from evenstep.config.schedulers import Plateau
from evenstep.runs.metrics import Row
from evenstep.train.callbacks.base import Callback

if TYPE_CHECKING:
    from evenstep.train.trainer import Trainer


class EarlyStopping(Callback):
    """Counts the validations without improvement, and stops the run after `eval.patience`."""

    def on_start(self, run: "Trainer") -> None:
        self._stop_if_out_of_patience(run)

    def after_step(self, run: "Trainer") -> None:
        # A run's last step is always logged, and the validation that comes next may end this one.
        is_last_chance = run.state.stale_validations + 1 == run.settings.eval.patience
        if is_last_chance and run.is_regular_validation():
            run.logs_this_step = True

    def after_eval(self, run: "Trainer", metrics: Row) -> None:
        state = run.state
        if (cost := run.cost_of(metrics)) is None:
            return
        if cost < (math.inf if state.bar is None else state.bar):
            state.bar, state.stale_validations = cost - run.settings.eval.min_delta, 0
        else:
            state.stale_validations += 1
        self._stop_if_out_of_patience(run)

    def _stop_if_out_of_patience(self, run: "Trainer") -> None:
        settings = run.settings.eval
        if run.state.stale_validations == settings.patience:
            run.stop(f"no better {settings.metric} within eval.patience={settings.patience}")


class ReduceOnPlateau(Callback):
    """Counts the drops of the learning rate that `scheduler=plateau` then applies."""

    def __init__(self, settings: Plateau) -> None:
        self._settings = settings

    def after_eval(self, run: "Trainer", metrics: Row) -> None:
        if (cost := run.cost_of(metrics)) is not None:
            run.state.plateau.observe(cost, self._settings)
