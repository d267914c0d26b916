"""Evenstep: the experiment defines the result; hardware and interruptions change only the speed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evenstep.api import RunHandle, multirun, run
    from evenstep.errors import RunError, UsageError
    from evenstep.media import Histogram, Image, Text
    from evenstep.report.writing import load_runs
    from evenstep.tasks.base import Task
    from evenstep.train.callbacks.base import Callback
    from evenstep.train.step import Step

__all__ = [
    "Callback",
    "Histogram",
    "Image",
    "RunError",
    "RunHandle",
    "Step",
    "Task",
    "Text",
    "UsageError",
    "__version__",
    "load_runs",
    "multirun",
    "run",
]
__version__ = "0.1.0"

_HOMES = {
    **dict.fromkeys(("RunHandle", "multirun", "run"), "api"),
    **dict.fromkeys(("RunError", "UsageError"), "errors"),
    **dict.fromkeys(("Histogram", "Image", "Text"), "media"),
    "load_runs": "report.writing",
    "Task": "tasks.base",
    "Callback": "train.callbacks.base",
    "Step": "train.step",
}


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, so that every command starts quickly."""
    if name not in _HOMES:
        raise AttributeError(f"module 'evenstep' has no attribute {name!r}")
    return getattr(import_module(f"evenstep.{_HOMES[name]}"), name)
