"""Builds the callbacks that the settings name, and runs those of users."""

from typing import TYPE_CHECKING

from evenstep.config.callbacks import BuiltInCallback
from evenstep.config.fields import Target
from evenstep.config.settings import Settings
from evenstep.config.targets import bind
from evenstep.runs.metrics import Row
from evenstep.train.callbacks.base import Callback, InternalCallback

if TYPE_CHECKING:
    from evenstep.train.trainer import Trainer


def build_callbacks(settings: Settings) -> dict[str, Callback]:
    """Returns the callbacks of the `callbacks` section by name, in their order."""
    built: dict[str, Callback] = {}
    for name, node in settings.callbacks.items():
        if isinstance(node, BuiltInCallback):
            built[name] = node.import_implementation()(node)
        elif isinstance(node, Target):
            built[name] = CustomCallback(name, node)
    return built


class CustomCallback(InternalCallback):
    """Runs a user's callback."""

    def __init__(self, name: str, settings: Target) -> None:
        self._callback = bind(f"callbacks.{name}", settings)()

    def on_start(self, run: "Trainer") -> None:
        self._callback.on_start(run)

    def before_update(self, run: "Trainer") -> None:
        self._callback.before_update(run)

    def after_step(self, run: "Trainer") -> None:
        self._callback.after_step(run)

    def before_judging(self, run: "Trainer", metrics: Row) -> None:
        self._callback.after_eval(run, dict(metrics))

    def on_end(self, run: "Trainer") -> None:
        self._callback.on_end(run)
