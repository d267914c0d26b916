"""Random and TPE search with Optuna, and successive halving."""

import itertools
import logging
import math
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from evenstep.compose.overrides import spell
from evenstep.errors import UsageError
from evenstep.runs.folder import shown
from evenstep.runs.lock import Lock
from evenstep.runs.metrics import rank
from evenstep.runs.result import check_format
from evenstep.sweep.definition import Halving, Search, Space
from evenstep.sweep.grid import Combination, Range

log = logging.getLogger(__name__)


# Successive halving


WHOLE = Fraction(1)


@dataclass(frozen=True)
class Scores:
    """A configuration's value of `eval.metric` for each seed, or None where it has none."""

    values: Sequence[float | None]
    has_failed: bool = False
    """A job raised an error, which unlike divergence says nothing about the configuration."""


Measure = Callable[[Sequence[Combination], Fraction], list[Scores]]
"""Trains configurations to a share of their run."""


def successive_halving(
    candidates: Sequence[Combination],
    measure: Measure,
    halving: Halving | None,
    higher_is_better: bool,
) -> dict[Combination, tuple[Fraction, Scores]]:
    """Trains all candidates to the first rung, and only the best further.

    Returns how far each got, and its scores there. Without `halving`, all train to the end.
    """
    reached: dict[Combination, tuple[Fraction, Scores]] = {}
    candidates = list(dict.fromkeys(candidates))
    rungs = [rung.amount / 100 for rung in halving.rungs] if halving else []
    for share in (*rungs, WHOLE):
        scores = dict(zip(candidates, measure(candidates, share), strict=True))
        reached |= {combination: (share, found) for combination, found in scores.items()}
        if halving:
            seeds = [
                (combination, value)
                for combination, found in scores.items()
                for value in found.values
            ]
            leaders = rank(seeds, higher_is_better)[: math.ceil(len(candidates) / halving.factor)]
            candidates = [standing.configuration for standing in leaders]
    return reached


# Random and TPE search


RunRound = Callable[[Sequence[Combination]], dict[Combination, tuple[Fraction, Scores]]]
FORMAT = 1
_TPE_ROUND = 4


class Study:
    """A search whose trials Optuna draws and keeps in a journal.

    Each start goes through all of the journal's rounds again, which costs nothing where the runs
    are done, and then draws more.
    """

    def __init__(self, settings: Search, space: Space, higher_is_better: bool) -> None:
        self._optuna = require_optuna()
        self._settings, self._space, self._higher_is_better = settings, space, higher_is_better

    def run(self, journal: Path, run_round: RunRound) -> None:
        """Runs the search. If its runs' inputs have changed, it does so in a further journal."""
        further = (journal.with_stem(f"{journal.stem}-{number}") for number in itertools.count(2))
        for path in itertools.chain([journal], further):
            if self._replay(path, run_round):
                return

    def _replay(self, journal: Path, run_round: RunRound) -> bool:
        """Returns False if a trial's runs no longer have the score that the journal has for it."""
        with self._open(journal) as study:
            for number, trials in enumerate(self._rounds(study), start=1):
                first, last = (trial.user_attrs["index"] + 1 for trial in (trials[0], trials[-1]))
                log.info(
                    "Round %d: trials %d to %d of %d.", number, first, last, self._settings.trials
                )
                combinations = [tuple(trial.user_attrs["overrides"]) for trial in trials]
                reached = run_round(combinations)
                for trial, combination in zip(trials, combinations, strict=True):
                    if not trial.state.is_finished():
                        self._tell(study, trial, *reached[combination])
                    elif _is_outdated(trial, *reached[combination]):
                        return False
        return True

    @contextmanager
    def _open(self, journal: Path) -> Iterator[Any]:
        journal.parent.mkdir(parents=True, exist_ok=True)
        lock = Lock(journal.with_name(f".{journal.name}.lock"), f"The search in {shown(journal)}")
        try:
            if journal.exists():  # A kill may have left half a line, which Optuna would append to.
                os.truncate(journal, journal.read_bytes().rfind(b"\n") + 1)
            storages = self._optuna.storages
            backend = storages.journal.JournalFileBackend(str(journal), _AlreadyLocked())
            try:
                study = self._optuna.create_study(
                    study_name="search",
                    storage=storages.JournalStorage(backend),
                    direction="maximize" if self._higher_is_better else "minimize",
                    load_if_exists=True,
                )
            except (ValueError, KeyError):
                raise UsageError(
                    f"{shown(journal)} is damaged. Remove it: the search then draws its trials "
                    "again, and finds their runs done."
                ) from None
            if "format" not in study.user_attrs:
                study.set_user_attr("format", FORMAT)
            check_format(journal, study.user_attrs["format"], FORMAT)
            yield study
        finally:
            lock.release()

    def _rounds(self, study: Any) -> Iterator[list[Any]]:
        wanted = self._settings.trials
        size = self._settings.round or (_TPE_ROUND if self._settings.method == "tpe" else wanted)
        start = 0
        while start < wanted:
            # A trial without these attributes was cut short while it was being drawn.
            drawn = [trial for trial in study.trials if "round" in trial.user_attrs]
            begun = [trial for trial in drawn if trial.user_attrs["round"] == start]
            if not any(trial.state.is_finished() for trial in begun):
                for index in range(start + len(begun), min(start + size, wanted)):
                    self._draw(study, index, start)
            trials = [trial for trial in study.trials if trial.user_attrs.get("round") == start]
            yield trials
            start += len(trials)

    def _draw(self, study: Any, index: int, round_start: int) -> None:
        # A sampler for each trial, since the journal does not hold a sampler's random state.
        seed, samplers = (self._settings.seed * 1_000_003 + index) % 2**32, self._optuna.samplers
        if self._settings.method == "random":
            study.sampler = samplers.RandomSampler(seed)
        else:
            startup_trials = min(10, max(2, self._settings.trials // 3))
            study.sampler = samplers.TPESampler(seed=seed, n_startup_trials=startup_trials)
        trial = study.ask()
        overrides = [f"{key}={_suggest(trial, key, span)}" for key, span in self._space.items()]
        for name, value in {"overrides": overrides, "index": index, "round": round_start}.items():
            trial.set_user_attr(name, value)

    def _tell(self, study: Any, trial: Any, share: Fraction, scores: Scores) -> None:
        states = self._optuna.trial.TrialState
        values = [value for value in scores.values if value is not None]
        if scores.has_failed:
            study.tell(trial.number, state=states.FAIL)
        elif len(values) < len(scores.values):
            study.tell(trial.number, -math.inf if self._higher_is_better else math.inf)
        elif share == WHOLE:
            study.tell(trial.number, statistics.fmean(values))
        else:
            live = self._optuna.Trial(study, trial._trial_id)
            live.report(statistics.fmean(values), step=int(share * 1000))
            study.tell(trial.number, state=states.PRUNED)


def corners(space: Space) -> list[Combination]:
    """Returns a few combinations that cover every listed value and both ends of every range."""
    values = {
        key: [spell(span.tidy(end)) for end in (span.low, span.high)]
        if isinstance(span, Range)
        else span
        for key, span in space.items()
    }
    count = max(map(len, values.values()))
    return [
        tuple(f"{key}={v[min(n, len(v) - 1)]}" for key, v in values.items()) for n in range(count)
    ]


def require_optuna() -> Any:
    try:
        import optuna
    except ImportError:
        raise UsageError(
            "A search needs Optuna. Install Evenstep's extra `search`, or run: pip install optuna"
        ) from None
    optuna.logging.set_verbosity(logging.ERROR)
    return optuna


def _is_outdated(trial: Any, share: Fraction, scores: Scores) -> bool:
    values = [value for value in scores.values if value is not None]
    if scores.has_failed or len(values) < len(scores.values) or trial.state.name != "COMPLETE":
        return False
    return share == WHOLE and not math.isclose(trial.value, statistics.fmean(values))


def _suggest(trial: Any, key: str, span: Range | list[str]) -> str:
    if not isinstance(span, Range):
        return str(trial.suggest_categorical(key, span))
    if span.is_integer:
        return spell(trial.suggest_int(key, int(span.low), int(span.high), log=span.log))
    return spell(span.tidy(trial.suggest_float(key, span.low, span.high, log=span.log)))


class _AlreadyLocked:
    """Replaces Optuna's lock, which is a file that a killed process would leave behind."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass
