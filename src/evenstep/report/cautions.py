"""Finds the weaknesses of a comparison that its reader should be warned of."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from evenstep.config.wording import counted
from evenstep.errors import listing
from evenstep.inputs.changes import Contents, conflicts
from evenstep.report.comparison import RATE, Comparison, Configuration, spell
from evenstep.runs.metrics import is_of_split
from evenstep.runs.result import AT_RUNG, Status

_SIGNIFICANT = 0.05


class Caution(NamedTuple):
    """A warning about a comparison, and a command that would settle it, if there is one."""

    text: str
    command: str | None = None


def cautions(comparison: Comparison) -> list[Caution]:
    kinds = (
        _unread,
        _unfinished,
        _displaced,
        _unlike,
        _edges,
        _budgets,
        _noise,
        _provenance,
        _hardware,
    )
    return [caution for kind in kinds for caution in kind(comparison)]


def _unread(comparison: Comparison) -> Iterator[Caution]:
    for folder, reason in comparison.skipped.items():
        yield Caution(f"{folder} is skipped: {reason}.")
    if superseded := [run.folder.shown() for run in comparison.superseded]:
        which = (
            f"newer runs have their settings, and other code or inputs: {listing(superseded, 3)}"
        )
        count = counted(len(superseded), "superseded run")
        if comparison.question.with_superseded:
            yield Caution(f"This includes {count}; {which}.")
        else:
            yield Caution(f"This leaves out {count}; {which}. --superseded includes them.")
    if repeats := [run.folder.shown() for run in comparison.repeats]:
        yield Caution(f"Left out, as repeats of a configuration and seed: {listing(repeats, 3)}.")
    if not is_of_split(comparison.metric, "val"):
        yield Caution(
            f"The runs are compared by {comparison.metric}, which is no validation metric."
        )


def _unfinished(comparison: Comparison) -> Iterator[Caution]:
    states = Counter(
        "dropped by halving" if run.result and run.result.reason == AT_RUNG else str(run.status)
        for run in comparison.records
        if not run.status.is_final
    )
    if states:
        some = ", ".join(f"{count:,} {status}" for status, count in states.items())
        yield Caution(f"Some runs have no result, and count as missing seeds: {some}.")


def _displaced(comparison: Comparison) -> Iterator[Caution]:
    metric, sign = comparison.metric, 1 if comparison.higher_is_better else -1
    for winner, *others in comparison.methods.values():
        means = {c: mean for c in (winner, *others) if (mean := c.mean(metric)) is not None}
        best = max(means, key=lambda c: sign * means[c], default=winner)
        if best is not winner and (best.diverged or best.missing):
            yield Caution(
                f"{best.label()} has a better mean than its method's winner, {means[best]:.4g}, "
                f"but {best.diverged} of its seeds diverged and {best.missing} are missing."
            )


def _unlike(comparison: Comparison) -> Iterator[Caution]:
    for key in sorted({"task", "train.duration"} - {comparison.by}):
        if len(found := {spell(c.example.values.get(key)) for c in comparison.contenders}) > 1:
            yield Caution(f"Those that are compared differ in {key}: {listing(sorted(found), 5)}.")
    runs = [run for c in comparison.contenders for run in c.runs.values()]
    results = [r.result for r in runs if r.settings.eval.patience and r.status is Status.FINISHED]
    if any(result and result.weights_step is None for result in results):
        yield Caution(
            "Runs that stopped early under Evenstep 0.1.0 are scored by their last validation, "
            "which is worse than their best. `evenstep eval RUN --best` scores the best."
        )


def _edges(comparison: Comparison) -> Iterator[Caution]:
    is_whole = comparison.by == RATE or len(comparison.methods) == 1
    for best, *others in [comparison.configurations] if is_whole else comparison.methods.values():
        optimizer = best.example.values["optimizer"]
        others = [c for c in others if c.example.values["optimizer"] == optimizer]
        # In a grid, those that differ from it in the rate alone. A search has none.
        grid = [c for c in others if c.label(without=[RATE]) == best.label(without=[RATE])]
        rate = best.example.settings.optimizer.lr
        rates = sorted({rate, *(c.example.settings.optimizer.lr for c in grid or others)} - {0})
        if (
            len(rates) < 2
            or rate not in (rates[0], rates[-1])
            or not best.scores(comparison.metric)
        ):
            continue
        end, neighbour = ("lowest", rates[1]) if rate == rates[0] else ("highest", rates[-2])
        factor = max(rate / neighbour, neighbour / rate, 1.5) ** (1 if end == "highest" else -1)
        further = [float(f"{rate * factor**power:.2g}") for power in (1, 2)]
        # With the rates that are done, so that the new sweep's own report sees the whole grid.
        values = ",".join(map(repr, sorted([*(rates if grid else [rate]), *further])))
        seeds = ",".join(map(str, sorted(best.expected or best.runs)))
        command = best.example.command(f"{RATE}={values}", f"seed={seeds}", sweep=True)
        whose = optimizer if is_whole else comparison.name_of(best)
        yield Caution(
            f"The best rate of {whose}, {rate:.3g}, is the {end} that was tried. To go further:",
            command,
        )


def _budgets(comparison: Comparison) -> Iterator[Caution]:
    tried = {method: len(configurations) for method, configurations in comparison.methods.items()}
    if len(set(tried.values())) > 1:
        counts = listing(f"{method} {count:,}" for method, count in tried.items())
        yield Caution(f"The methods had unequal tuning budgets. Configurations tried: {counts}.")


def _noise(comparison: Comparison) -> Iterator[Caution]:
    leaders = [c for c in comparison.contenders if c.scores(comparison.metric)][:2]
    if len(leaders) < 2:
        return
    lead = "The lead of {} over {}".format(*map(comparison.name_of, leaders))
    leads = _paired_leads(comparison, *leaders)
    if len(leads) < 2:
        yield Caution(
            f"{lead} rests on {counted(len(leads), 'shared seed')}, and may be seed noise."
        )
    elif (chance := paired_p_value(leads)) > _SIGNIFICANT:
        yield Caution(
            f"{lead} is within seed noise: {statistics.fmean(leads):.2g} on average, ahead on "
            f"{sum(value > 0 for value in leads)} of {len(leads)} seeds, "
            f"p = {chance:.2f} in a paired t-test."
        )
    if leads and statistics.fmean(leads) < 0:
        yield Caution(
            f"{lead} comes from the other's diverged or missing seeds. "
            "On those that they share, it is behind."
        )


def _paired_leads(
    comparison: Comparison, first: Configuration, second: Configuration
) -> list[float]:
    own, other = first.scores(comparison.metric), second.scores(comparison.metric)
    sign = 1 if comparison.higher_is_better else -1
    return [sign * (own[seed] - other[seed]) for seed in own if seed in other]


def paired_p_value(differences: list[float]) -> float:
    """Returns a paired t-test's two-sided p-value, by the finite series for Student's t."""
    freedom, mean, sd = (
        len(differences) - 1,
        statistics.fmean(differences),
        statistics.stdev(differences),
    )
    if not sd:
        return float(not mean)
    angle = math.atan(abs(mean) / sd * math.sqrt((freedom + 1) / freedom))
    is_odd, total = freedom % 2, 0.0
    term = math.cos(angle) if is_odd else 1.0
    for power in range(is_odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    within = math.sin(angle) * total
    return 1 - (2 / math.pi * (angle + within) if is_odd else within)


def _provenance(comparison: Comparison) -> Iterator[Caution]:
    results = [run.result for run in comparison.records if run.result and run.result.legs]
    if (count := len({result.data_fingerprint for result in results})) > 1:
        yield Caution(f"The runs differ in data: there are {count} versions of it.")
    if (count := len({result.code_fingerprint for result in results} - {None})) > 1:
        yield Caution(f"The runs differ in code: there are {count} versions of their _target_s.")
    read: Contents = {}
    differing: dict[str, None] = {}
    for contents in {id(one): one for one in comparison.inputs.values()}.values():
        differing |= dict.fromkeys(conflicts(read, contents))
        read |= contents
    if differing and count <= 1 and len({result.data_fingerprint for result in results}) == 1:
        yield Caution(f"The runs have read different versions of {listing(differing, 3)}.")
    for library in ("evenstep", "torch"):
        if len(found := {leg.versions.get(library) for r in results for leg in r.legs}) > 1:
            yield Caution(f"The runs differ in code: {library} {listing(sorted(map(str, found)))}.")


def _hardware(comparison: Comparison) -> Iterator[Caution]:
    results = (run.result for run in comparison.records if run.result)
    machines = {
        f"{leg.nodes * leg.devices} × {leg.device}"
        + f" with {counted(leg.threads, 'thread')}" * (leg.device == "cpu")
        for result in results
        for leg in result.legs
        if leg.last_step > leg.first_step
    }
    if len(machines) > 1 and len(comparison.records) > 1:
        yield Caution(f"Seconds come from different hardware: {listing(sorted(machines), 4)}.")
