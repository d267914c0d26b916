"""Evenstep: the experiment defines the result; hardware and interruptions change only the speed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evenstep.report.writing import load_runs

__all__ = ["__version__", "load_runs"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Imported on first use, so that every command starts quickly."""
    if name == "load_runs":
        return import_module("evenstep.report.writing").load_runs
    raise AttributeError(f"module 'evenstep' has no attribute {name!r}")
