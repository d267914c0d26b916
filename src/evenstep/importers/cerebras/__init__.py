"""The params of Cerebras Model Zoo: `runconfig` and its neighbours, or the later `trainer` tree."""

from evenstep.importers.cerebras import cluster, loop, optimization, problem, schedule
from evenstep.importers.cerebras.names import entries
from evenstep.importers.draft import Draft
from evenstep.importers.source import Source

__all__ = ["convert", "entries"]


def convert(source: Source, draft: Draft) -> None:
    problem.convert(source, draft)
    loop.convert(source, draft)
    cluster.convert(source, draft)
    optimization.convert(source, draft)
    schedule.convert(source, draft)
