"""mindformers' nested YAML, and its TrainingArguments as a flat file."""

from evenstep.importers.draft import Draft
from evenstep.importers.mindformers import intervals, layout, optimization, problem
from evenstep.importers.mindformers.names import defaults_for, entries
from evenstep.importers.source import Source

__all__ = ["convert", "entries"]


def convert(source: Source, draft: Draft) -> None:
    defaults = defaults_for(source)
    problem.convert(source, draft)
    batches = layout.convert(source, draft, defaults)
    optimization.convert(source, draft, defaults, batches)
    intervals.convert(source, draft, defaults)
