"""The best configuration of each method, and how the methods compare."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from evenstep.errors import UsageError, choices
from evenstep.inputs.conflicts import Records
from evenstep.report.grouping import Configuration, group, spell
from evenstep.report.records import Record
from evenstep.runs.ranking import rank
from evenstep.runs.versions import successors

AXES = {"step": "steps", "samples": "samples", "seconds": "training seconds"}

_SHOWN_OF_ONE_METHOD = 5


@dataclass(frozen=True)
class Question:
    by: str = "optimizer"
    metric: str | None = None
    """By default the runs' `eval.metric`."""
    higher_is_better: bool | None = None
    target: float | None = None
    heat_map: tuple[str, ...] = ()
    with_superseded: bool = False


@dataclass(frozen=True)
class Arrival:
    """At the target: the mean over the seeds that got there."""

    seeds: int
    means: dict[str, float | None]


class Comparison:
    def __init__(
        self, records: Sequence[Record], skipped: dict[str, str], question: Question
    ) -> None:
        self.successors = successors((run.folder, run.result) for run in records)
        self.superseded = [run for run in records if run.folder in self.successors]
        if not question.with_superseded:
            records = [run for run in records if run.folder not in self.successors]
        reader = Records()
        self.inputs = {run.folder: reader.contents(run.folder.inputs) for run in records}
        self.records, self.skipped, self.question, self.by = records, skipped, question, question.by
        known = sorted({key for run in records for key in run.values} - {"seed"})
        for key in (question.by, *question.heat_map):
            if key not in known:
                raise UsageError(f"{key} is not a setting to compare by. {choices(key, known)}")
        self.metric, self.higher_is_better = _choose_metric(records, question)
        found, self.repeats = group(records, self.inputs, also=[question.by, *question.heat_map])
        self.configurations = self._ranked(found, on_shared_seeds=True)
        """The best first. One that lacks seeds comes behind all that lack fewer."""
        self.keys = list(dict.fromkeys(key for c in found for key in c.values))
        methods: dict[str, list[Configuration]] = {}
        for configuration in self.configurations:
            methods.setdefault(self.method_of(configuration), []).append(configuration)
        self.winners = self._ranked([tried[0] for tried in methods.values()], on_shared_seeds=False)
        """One for each method, the best first. The last ones may have no result."""
        self.methods = {name: methods[name] for name in map(self.method_of, self.winners)}

    def method_of(self, configuration: Configuration) -> str:
        return spell(configuration.example.values.get(self.by))

    @cached_property
    def contenders(self) -> list[Configuration]:
        """The winners, or if there is only one method, its best few."""
        return self.winners if len(self.methods) > 1 else self.configurations[:_SHOWN_OF_ONE_METHOD]

    def name_of(self, configuration: Configuration) -> str:
        if len(self.methods) > 1 and configuration in self.winners:
            method = self.method_of(configuration)
            return method if "." not in self.by else f"{self.by}={method}"
        return configuration.label() or configuration.example.settings.name

    @cached_property
    def test_metrics(self) -> list[str]:
        results = (run.result for c in self.winners for run in c.runs.values() if run.result)
        names = dict.fromkeys(name for result in results for name in result.metrics)
        return [name for name in names if name.startswith("test/") and name != "test/count"]

    def arrival(self, configuration: Configuration) -> Arrival:
        """At the first validation that is as good as the target."""
        target, reached = self.question.target, list[dict[str, float]]()
        for run in configuration.runs.values() if target is not None else ():
            steps, values = run.series(self.metric)
            sign = 1 if self.higher_is_better else -1
            if len(first := steps[sign * values >= sign * (target or 0)][:1]):
                reached.append({axis: float(run.at_steps(axis, first)[0]) for axis in AXES})
        means = {
            axis: float(np.mean([r[axis] for r in reached])) if reached else None for axis in AXES
        }
        return Arrival(len(reached), means)

    def _ranked(self, found: list[Configuration], on_shared_seeds: bool) -> list[Configuration]:
        """Seeds that were added for only a few configurations have no say in choosing them."""

        def scores(configuration: Configuration) -> list[float | None]:
            own, expected = configuration.scores(self.metric), configuration.expected
            if on_shared_seeds and own.keys() & expected:
                own = {seed: score for seed, score in own.items() if seed in expected}
            diverged = {s for s, run in configuration.runs.items() if run.status == "diverged"}
            return [own.get(seed) for seed in {*own, *expected, *diverged}]

        standings = rank(((c, score) for c in found for score in scores(c)), self.higher_is_better)
        ranked = [standing.configuration for standing in standings]
        return [*ranked, *(c for c in found if not c.scores(self.metric))]


def _choose_metric(records: Sequence[Record], question: Question) -> tuple[str, bool]:
    logged = sorted(
        {key for run in records for key in run.columns if key.startswith(("val/", "train/"))}
    )
    metric = (
        question.metric or Counter(r.settings.eval.metric for r in records).most_common(1)[0][0]
    )
    if question.metric and metric not in logged:
        why = (
            "choosing by a test metric would flatter it"
            if metric.startswith("test/")
            else "no run has it"
        )
        raise UsageError(f"--metric {metric}: {why}. {choices(metric, logged)}")
    if metric not in logged and any(run.final("train/loss") is not None for run in records):
        metric = "train/loss"
    if question.higher_is_better is not None:
        return metric, question.higher_is_better
    own = next((run.settings.eval for run in records if run.settings.eval.metric == metric), None)
    usual = records[0].settings.eval.model_copy(
        update={"metric": metric.replace("train/", "val/"), "mode": "auto"}
    )
    if not own and not usual.usual_mode():
        raise UsageError(f"--metric {metric}: is lower or higher better? Add --mode min or max.")
    return metric, (own or usual).higher_is_better
