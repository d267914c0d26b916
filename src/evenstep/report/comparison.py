"""Groups runs into configurations, and finds the best of each method."""

import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from evenstep.config.settings import GROUPS, show
from evenstep.errors import UsageError, choices
from evenstep.inputs.changes import Contents, Records, versions_of
from evenstep.report.records import Record
from evenstep.runs.folder import RunFolder
from evenstep.runs.metrics import is_counter, is_of_split, rank
from evenstep.runs.result import Status
from evenstep.runs.status import successors

RATE = "optimizer.lr"

_CONTENTS = {
    "model": ("model.pretrained",),
    "data": ("data.path", "data.tokenizer", "data.val_path"),
    "init": ("init.path",),
    "code": (),
}
"""Each fingerprint, and the settings that may tell a reader what is behind it."""


@dataclass(frozen=True, eq=False)
class Configuration:
    """The runs that differ only in their seed."""

    values: dict[str, Any]
    """The values of the settings that vary. Those that it does not have are left out."""
    runs: dict[int, Record]
    """The runs, by seed."""
    expected: frozenset[int]
    """The seeds that at least half of all configurations have."""

    @property
    def missing(self) -> int:
        ended = {seed for seed, run in self.runs.items() if run.status.is_final}
        return len({*self.expected, *self.runs} - ended)

    def label(self, without: Iterable[str] = ()) -> str:
        shown = {key: value for key, value in self.values.items() if key not in set(without)}
        return " ".join(f"{key}={spell(value)}" for key, value in shown.items())

    def short_label(self) -> str:
        """Returns a label for a legend, such as `sgd lr=0.1`."""
        ends = [key.rpartition(".")[2] for key in self.values]
        return " ".join(
            f"{end if ends.count(end) == 1 else key}=" * (key not in GROUPS) + spell(value)
            for (key, value), end in zip(self.values.items(), ends, strict=True)
        )

    def scores(self, metric: str) -> dict[int, float]:
        finals = {seed: run.final(metric) for seed, run in self.runs.items()}
        return {seed: value for seed, value in finals.items() if value is not None}

    def mean(self, metric: str) -> float | None:
        return statistics.fmean(scores) if (scores := self.scores(metric).values()) else None

    def sd(self, metric: str) -> float | None:
        return statistics.stdev(scores) if len(scores := self.scores(metric).values()) > 1 else None

    @property
    def diverged(self) -> int:
        return sum(run.status is Status.DIVERGED for run in self.runs.values())

    @property
    def example(self) -> Record:
        return max(self.runs.values(), key=lambda run: run.result is not None)


def spell(value: Any) -> str:
    return f"{value:.8g}" if isinstance(value, float) else show(value)


def group(
    records: Sequence[Record], inputs: Mapping[RunFolder, Contents], also: Iterable[str]
) -> tuple[list[Configuration], list[Record]]:
    """Returns the configurations, and the runs left out for repeating a configuration and seed.

    The keys in `also` tell configurations apart even if they cannot change a result.
    """
    keys = _varying(records, set(also))
    labels = [{key: run.values[key] for key in keys if key in run.values} for run in records]
    for content, settings in _CONTENTS.items():
        _tell_apart(records, labels, content, settings)
    _tell_apart_by_inputs(records, labels, inputs)
    members: dict[str, tuple[dict[str, Any], dict[int, Record]]] = {}
    repeats = []
    for run, label in sorted(
        zip(records, labels, strict=True), key=lambda pair: _preference(pair[0])
    ):
        runs = members.setdefault(_frozen(label), (label, {}))[1]
        if runs.setdefault(run.settings.seed, run) is not run:
            repeats.append(run)
    counts = Counter(seed for _, runs in members.values() for seed in runs)
    expected = frozenset(seed for seed, count in counts.items() if 2 * count >= len(members))
    found = [
        Configuration(label, dict(sorted(runs.items())), expected)
        for label, runs in members.values()
    ]
    return found, repeats


def _varying(records: Sequence[Record], also: set[str]) -> list[str]:
    """Returns the settings that vary, but not just because each choice has its own defaults."""
    found, by_kind = defaultdict[str, set[str]](set), defaultdict[tuple[str, Any], set[str]](set)
    chosen = {RATE, *also}
    for run in records:
        for key in (key for key in run.values if key in run.deciding or key in also):
            section, _, name = key.partition(".")
            found[key].add(text := _frozen(run.values[key]))
            by_kind[key, run.values.get(section) if name else None].add(text)
    for key, kind in by_kind:
        section, _, name = key.partition(".")
        siblings = (
            [run for run in records if run.values.get(section) == kind] if section in GROUPS else []
        )
        if kind and name and any(key not in run.values for run in siblings):
            found[key].add("absent")  # A target's argument that only some runs set.
            chosen.add(key)
        elif (
            len(by_kind[key, kind]) > 1
            or not name
            or not _is_default(key, kind, by_kind[key, kind])
        ):
            chosen.add(key)
    order = [*GROUPS, "train"]
    varying = [key for key in found if key != "seed" and key in chosen and len(found[key]) > 1]
    return sorted(
        varying,
        key=lambda key: order.index(s) if (s := key.partition(".")[0]) in order else len(order),
    )


def _is_default(key: str, kind: Any, texts: set[str]) -> bool:
    section, _, name = key.partition(".")
    schema = GROUPS.get(section, {}).get(kind)
    return schema is not None and texts == {_frozen(schema.defaults().get(name))}


def _tell_apart(
    records: Sequence[Record], labels: list[dict[str, Any]], content: str, settings: Sequence[str]
) -> None:
    """Labels runs on other data or code, which despite equal settings are not just other seeds."""
    prints = [getattr(run.result, f"{content}_fingerprint", None) for run in records]

    def is_enough(additions: list[Any]) -> bool:
        rows = zip(records, labels, additions, prints, strict=True)
        found = {(_frozen([label, more]), p) for run, label, more, p in rows if run.result}
        return len(found) == len({named for named, _ in found})

    if is_enough([None] * len(records)):
        return
    options = {key: [run.values.get(key) for run in records] for key in settings}
    options[f"{content}_version"] = [(fingerprint or "none")[:6] for fingerprint in prints]
    key = next((key for key in settings if is_enough(options[key])), f"{content}_version")
    for label, value in zip(labels, options[key], strict=True):
        label[key] = value


def _tell_apart_by_inputs(
    records: Sequence[Record], labels: list[dict[str, Any]], inputs: Mapping[RunFolder, Contents]
) -> None:
    """Numbers the versions, oldest first, where seeds have read different contents of one input."""
    alike = defaultdict[str, list[tuple[Record, dict[str, Any]]]](list)
    for run, label in zip(records, labels, strict=True):
        alike[_frozen(label)].append((run, label))
    for members in alike.values():
        members.sort(
            key=lambda m: m[0].result.legs[0].started if m[0].result and m[0].result.legs else "~"
        )
        if any(numbers := versions_of(inputs[run.folder] for run, _ in members)):
            paths = [run.values.get("data.path") for run, _ in members]
            is_told_by_path = len({*zip(paths, numbers, strict=True)}) == len({*paths})
            for (_, label), path, number in zip(members, paths, numbers, strict=True):
                label |= {"data.path": path} if is_told_by_path else {"inputs_version": number + 1}


def _preference(run: Record) -> tuple[bool, str]:
    return not run.status.is_final, str(run.folder.path)


def _frozen(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)


AXES = {"step": "steps", "samples": "samples", "seconds": "training seconds"}

_SHOWN_OF_ONE_METHOD = 5


@dataclass(frozen=True)
class Question:
    """The options of a report: what to compare, and by which metric."""

    by: str = "optimizer"
    metric: str | None = None
    """The metric to rank by. By default it is the runs' `eval.metric`."""
    higher_is_better: bool | None = None
    target: float | None = None
    heat_map: tuple[str, ...] = ()
    with_superseded: bool = False


@dataclass(frozen=True)
class Arrival:
    """What it took to reach the target, as means over the seeds that got there."""

    seeds: int
    means: dict[str, float | None]


class Comparison:
    """The runs' configurations, ranked, with the best one of each method."""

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
        """All of them, the best first. One that lacks seeds comes behind all that lack fewer."""
        self.keys = list(dict.fromkeys(key for c in found for key in c.values))
        methods: dict[str, list[Configuration]] = {}
        for configuration in self.configurations:
            methods.setdefault(self.method_of(configuration), []).append(configuration)
        self.winners = self._ranked([tried[0] for tried in methods.values()], on_shared_seeds=False)
        """The best of each method, the best first. The last ones may have no result."""
        self.methods = {name: methods[name] for name in map(self.method_of, self.winners)}

    def method_of(self, configuration: Configuration) -> str:
        return spell(configuration.example.values.get(self.by))

    @cached_property
    def contenders(self) -> list[Configuration]:
        """Returns the winners, or if there is only one method, its best few."""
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
        return [name for name in names if is_of_split(name, "test") and not is_counter(name)]

    def arrival(self, configuration: Configuration) -> Arrival:
        """Measures the runs at the first validation that is as good as the target."""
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
        """Sorts the best first. Seeds that only a few configurations have do not choose them."""

        def scores(configuration: Configuration) -> list[float | None]:
            own, expected = configuration.scores(self.metric), configuration.expected
            if on_shared_seeds and own.keys() & expected:
                own = {seed: score for seed, score in own.items() if seed in expected}
            diverged = {s for s, run in configuration.runs.items() if run.status == "diverged"}
            return [own.get(seed) for seed in {*own, *expected, *diverged}]

        standings = rank(((c, score) for c in found for score in scores(c)), self.higher_is_better)
        ranked = [standing.configuration for standing in standings]
        return [*ranked, *(c for c in found if not c.scores(self.metric))]


def metrics_of(records: Sequence[Record]) -> list[str]:
    """Returns the metrics that may choose a run, those of validation first. Tests' may not."""
    names = {key for run in records for key in run.columns}
    usable = (name for name in names if not is_counter(name) and not is_of_split(name, "test"))
    return sorted(usable, key=lambda n: (not is_of_split(n, "val"), n.count("/") > 1, n))


def _choose_metric(records: Sequence[Record], question: Question) -> tuple[str, bool]:
    logged = metrics_of(records)
    metric = (
        question.metric or Counter(r.settings.eval.metric for r in records).most_common(1)[0][0]
    )
    if question.metric and metric not in logged:
        why = (
            "choosing by a test metric would flatter it"
            if is_of_split(metric, "test")
            else "no run has it"
        )
        raise UsageError(f"--metric {metric}: {why}. {choices(metric, logged)}")
    if metric not in logged and any(run.final("train/loss") is not None for run in records):
        metric = "train/loss"
    if question.higher_is_better is not None:
        return metric, question.higher_is_better
    own = next((run.settings.eval for run in records if run.settings.eval.metric == metric), None)
    usual = records[0].settings.eval.model_copy(
        update={"metric": f"val/{metric.rpartition('/')[2]}", "mode": "auto"}
    )
    if not own and not usual.usual_mode():
        raise UsageError(f"--metric {metric}: is lower or higher better? Add --mode min or max.")
    return metric, (own or usual).higher_is_better
