"""Runs the trials of a search, or of a grid with halving, and reads their scores."""

import hashlib
import json
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

from evenstep.compose.app import App
from evenstep.config.wording import counted
from evenstep.errors import UsageError
from evenstep.launch.dispatcher import Dispatcher
from evenstep.launch.points import Point, PreparedPoints, prepare_points
from evenstep.runs.metrics import read_rows
from evenstep.runs.result import Status
from evenstep.sweep.definition import Sweep
from evenstep.sweep.grid import Combination
from evenstep.sweep.search import WHOLE, Scores, Study, corners, require_optuna, successive_halving

log = logging.getLogger(__name__)


class _UnfinishedError(Exception):
    """A job was paused or cancelled, so the trials cannot be compared yet."""


def check_trials(app: App, sweep: Sweep, is_preview: bool = False) -> PreparedPoints:
    """Prepares and checks the whole grid, or enough of a search's space to find its mistakes."""
    combinations = sweep.combinations()
    if sweep.search:
        require_optuna()
        combinations = [corner + seed for corner in corners(sweep.space) for seed in combinations]
    prepared = prepare_points(app, sweep, combinations, is_preview=is_preview)
    for settings in (point.job.settings for point in prepared.points):
        if settings.eval.metric != prepared.points[0].job.settings.eval.metric:
            raise UsageError("Trials are compared by eval.metric, so it must be the same for all.")
    if not all(point.submission.plan.data.has_val for point in prepared.points):
        raise UsageError("Trials are compared on the val split, and the data has none. Add one.")
    if sweep.halving and not all(point.submission.plan.steps for point in prepared.points):
        raise UsageError("Halving needs the number of steps. Set train.samples_per_epoch.")
    return prepared


class Trials:
    """Runs a search or a grid with halving, round by round, through the dispatcher."""

    def __init__(self, app: App, sweep: Sweep, dispatcher: Dispatcher) -> None:
        self._app, self._sweep, self._dispatcher = app, sweep, dispatcher
        self.prepared = PreparedPoints()
        """All points that have been tried."""
        self.is_complete = False
        self._checked: list[Point] = []
        self._has_reported = False

    def run(self) -> None:
        sweep, checked = self._sweep, check_trials(self._app, self._sweep)
        if not sweep.search or not checked.points:
            self.prepared = checked
        if not checked.points:
            return
        self._checked = checked.points
        self._report_superseded(checked)
        self._dispatcher.check(checked.points)
        higher_is_better = checked.points[0].job.settings.eval.higher_is_better

        def run_round(
            candidates: Sequence[Combination],
        ) -> dict[Combination, tuple[Fraction, Scores]]:
            return successive_halving(candidates, self._measure, sweep.halving, higher_is_better)

        try:
            if sweep.search:
                study = Study(sweep.search, sweep.space, higher_is_better)
                study.run(self._journal(checked.points), run_round)
            else:
                run_round([point.configuration for point in checked.points])
        except _UnfinishedError:
            return
        self.is_complete = True

    def _measure(self, configurations: Sequence[Combination], share: Fraction) -> list[Scores]:
        if self._sweep.search:
            self._prepare_new(configurations)
        seeds: dict[Combination, list[Point]] = {
            configuration: [] for configuration in configurations
        }
        for point in self.prepared.points:
            seeds.get(point.configuration, []).append(_paused_at(point, share))
        points = [point for group in seeds.values() for point in group]
        # Two draws that round to the same values share a folder.
        lacking = {point.folder: point for point in points if _score(point) is None}
        if self._sweep.halving and lacking:
            log.info("Training %s to %g%%.", counted(len(seeds), "configuration"), share * 100)
        states = self._dispatcher.run(list(lacking.values()), wait_for_all=True) if lacking else []
        ended = {state.folder: state.status for state in states}
        scores = {point.folder: _score(point) for point in points}
        stopped = {folder for folder in ended if scores[folder] is None}
        if any(not ended[f].is_final and ended[f] is not Status.FAILED for f in stopped):
            raise _UnfinishedError
        if self._dispatcher.was_interrupted:
            raise _UnfinishedError
        failed = {folder for folder in stopped if ended[folder] is Status.FAILED}
        return [
            Scores(
                [scores[p.folder] for p in group],
                not group or any(p.folder in failed for p in group),
            )
            for group in seeds.values()
        ]

    def _prepare_new(self, configurations: Sequence[Combination]) -> None:
        known = self.prepared
        tried = {*(point.combination for point in known.points), *known.refused, *known.crashed}
        combinations = [c + seed for c in configurations for seed in self._sweep.combinations()]
        new = prepare_points(
            self._app, self._sweep, [c for c in combinations if c not in tried], self._checked
        )
        self._report_superseded(new)
        known.points += new.points
        known.refused |= new.refused
        known.crashed |= new.crashed

    def _report_superseded(self, prepared: PreparedPoints) -> None:
        if not self._has_reported:
            for message in prepared.superseded():
                log.warning("%s", message)
                self._has_reported = True

    def _journal(self, corner_points: Sequence[Point]) -> Path:
        """Named by all that decides the scores, so that a changed search starts a new one."""
        sweep, first = self._sweep, corner_points[0]
        assert sweep.search
        identity = [
            sweep.search.model_dump(mode="json", exclude={"trials"}),
            sweep.halving and sweep.halving.model_dump(mode="json"),
            [point.submission.key for point in corner_points],
        ]
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        return first.folder.path.parent / f"{sweep.name}-{digest[:8]}.journal"


def _paused_at(point: Point, share: Fraction) -> Point:
    steps = point.submission.plan.steps
    step = math.ceil(share * steps) if steps and share != WHOLE else None
    submission = replace(point.submission, pause_at=step)
    return replace(point, job=replace(point.job, submission=submission))


def _score(point: Point) -> float | None:
    """Returns a point's metric at its pause, from the record, which further steps do not change."""
    metric, step = point.job.settings.eval.metric, point.submission.pause_at
    result = point.folder.read_result()
    if result and step is not None and result.step >= step:
        # A run that another sweep took past this step may have been validated only later.
        rows = (row for row in read_rows(point.folder.metrics) if row["step"] >= step)
        if row := next((row for row in rows if metric in row), None):
            return row[metric]
    return result.metrics.get(metric) if result and result.status is Status.FINISHED else None
