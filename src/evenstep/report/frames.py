"""`evenstep.load_runs`: the report's records, for a notebook."""

import warnings
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from evenstep.errors import needs
from evenstep.report.comparison import Question
from evenstep.report.tables import summary
from evenstep.report.writing import compare
from evenstep.runs.status import find_runs


class Runs(NamedTuple):
    """Three pandas data frames."""

    runs: Any
    """A row for each run, indexed by its folder: status, every setting, the last metrics, and
    whether it is `superseded`."""
    metrics: Any
    """The rows of every metrics.jsonl, with the folder as `run`."""
    summary: Any
    """A row for each configuration, as in summary.csv. Superseded runs have no part in it."""


def load_runs(*paths: str | PathLike[str]) -> Runs:
    """All runs under `paths`. A damaged one is skipped with a warning."""
    pandas = needs("pandas", "report", "load_runs")
    folders = [folder for path in paths or ["runs"] for folder in find_runs(Path(path))]
    comparison = compare(folders, Question())
    for folder, reason in comparison.skipped.items():
        warnings.warn(f"{folder} is skipped: {reason}.", stacklevel=2)
    rows, histories = [], []
    for record in (*comparison.records, *comparison.superseded):
        name, result = record.folder.shown(), record.result
        state: dict[str, Any] = (
            {"run_id": result.run_id, "step": result.step, **result.metrics} if result else {}
        )
        state["superseded"] = record.folder in comparison.successors
        rows.append({"run": name, "status": str(record.status), **record.values, **state})
        histories.append(pandas.DataFrame({"run": name, "step": None} | record.columns))
    metrics = pandas.concat(histories, ignore_index=True).astype({"step": int})
    configurations = pandas.DataFrame(summary(comparison).rows)
    return Runs(pandas.DataFrame(rows).set_index("run"), metrics, configurations)
