"""Runs that differ only in their seed are one configuration."""

import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from evenstep.config.settings import GROUPS
from evenstep.config.validation import show
from evenstep.inputs.conflicts import Contents, versions_of
from evenstep.report.records import Record
from evenstep.runs.folder import RunFolder
from evenstep.runs.result import Status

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
    values: dict[str, Any]
    """Of the settings that vary. Those that it does not have are left out."""
    runs: dict[int, Record]
    """By seed."""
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
        """Such as `sgd lr=0.1`, for a legend."""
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
    """Also the runs that repeat another's configuration and seed, and are left out.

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
    """Not what differs only because each kind of a group has defaults of its own."""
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
    """Runs on other data or code are not seeds of each other, although their settings are equal."""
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
