"""Evenstep: the experiment defines the result; hardware and interruptions change only the speed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evenstep.api import RunHandle, multirun, run
    from evenstep.errors import RunError, UsageError
    from evenstep.report.writing import load_runs
    from evenstep.tasks.base import Task
    from evenstep.train.step import Step

__all__ = [
    "RunError",
    "RunHandle",
    "Step",
    "Task",
    "UsageError",
    "__version__",
    "load_runs",
    "multirun",
    "run",
]
__version__ = "0.1.0"

_HOMES = {
    "load_runs": "report.writing",
    "Step": "train.step",
    "Task": "tasks.base",
    "run": "api",
    "multirun": "api",
    "RunHandle": "api",
    "RunError": "errors",
    "UsageError": "errors",
}


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, so that every command starts quickly."""
    if name not in _HOMES:
        raise AttributeError(f"module 'evenstep' has no attribute {name!r}")
    return getattr(import_module(f"evenstep.{_HOMES[name]}"), name)
