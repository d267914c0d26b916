"""Evenstep: the experiment defines the result; hardware and interruptions change only the speed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evenstep.report.writing import load_runs
    from evenstep.tasks.base import Task
    from evenstep.train.step import Step

__all__ = ["Step", "Task", "__version__", "load_runs"]
__version__ = "0.1.0"

_HOMES = {"load_runs": "report.writing", "Step": "train.step", "Task": "tasks.base"}


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, so that every command starts quickly."""
    if name not in _HOMES:
        raise AttributeError(f"module 'evenstep' has no attribute {name!r}")
    return getattr(import_module(f"evenstep.{_HOMES[name]}"), name)
