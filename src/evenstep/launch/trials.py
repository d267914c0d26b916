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
from evenstep.launch.points import Placement, Point, place
from evenstep.runs.metrics import read_rows
from evenstep.runs.result import Status
from evenstep.sweep.definition import Sweep
from evenstep.sweep.grid import Choice
from evenstep.sweep.search import WHOLE, Scores, Study, corners, race, require_optuna

log = logging.getLogger(__name__)


class _UnfinishedError(Exception):
    """A job was paused or cancelled, so the trials cannot be compared yet."""


def check_trials(app: App, sweep: Sweep, is_preview: bool = False) -> Placement:
    """The whole grid, or enough of a search's space to find its mistakes."""
    choices = sweep.choices()
    if sweep.search:
        require_optuna()
        choices = [corner + seed for corner in corners(sweep.space) for seed in choices]
    placement = place(app, sweep, choices, is_preview=is_preview)
    for settings in (point.job.settings for point in placement.points):
        if settings.eval.metric != placement.points[0].job.settings.eval.metric:
            raise UsageError("Trials are compared by eval.metric, so it must be the same for all.")
    if not all(point.submission.plan.data.has_val for point in placement.points):
        raise UsageError("Trials are compared on the val split, and the data has none. Add one.")
    if sweep.halving and not all(point.submission.plan.steps for point in placement.points):
        raise UsageError("Halving needs the number of steps. Set train.samples_per_epoch.")
    return placement


class Trials:
    def __init__(self, app: App, sweep: Sweep, dispatcher: Dispatcher) -> None:
        self._app, self._sweep, self._dispatcher = app, sweep, dispatcher
        self.placement = Placement()
        """All that has been tried."""
        self.is_complete = False
        self._checked: list[Point] = []
        self._has_reported = False

    def run(self) -> None:
        sweep, checked = self._sweep, check_trials(self._app, self._sweep)
        if not sweep.search or not checked.points:
            self.placement = checked
        if not checked.points:
            return
        self._checked = checked.points
        self._report_superseded(checked)
        self._dispatcher.check(checked.points)
        higher_is_better = checked.points[0].job.settings.eval.higher_is_better

        def race_among(entrants: Sequence[Choice]) -> dict[Choice, tuple[Fraction, Scores]]:
            return race(entrants, self._measure, sweep.halving, higher_is_better)

        try:
            if sweep.search:
                study = Study(sweep.search, sweep.space, higher_is_better)
                study.run(self._journal(checked.points), race_among)
            else:
                race_among([point.configuration for point in checked.points])
        except _UnfinishedError:
            return
        self.is_complete = True

    def _measure(self, configurations: Sequence[Choice], share: Fraction) -> list[Scores]:
        if self._sweep.search:
            self._place_new(configurations)
        seeds: dict[Choice, list[Point]] = {configuration: [] for configuration in configurations}
        for point in self.placement.points:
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

    def _place_new(self, configurations: Sequence[Choice]) -> None:
        known = self.placement
        tried = {*(point.choice for point in known.points), *known.refused, *known.crashed}
        choices = [c + seed for c in configurations for seed in self._sweep.choices()]
        new = place(self._app, self._sweep, [c for c in choices if c not in tried], self._checked)
        self._report_superseded(new)
        known.points += new.points
        known.refused |= new.refused
        known.crashed |= new.crashed

    def _report_superseded(self, placement: Placement) -> None:
        if not self._has_reported:
            for message in placement.superseded():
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
    """At the point's pause. It is read from the record, so it stays the same as the run goes on."""
    metric, step = point.job.settings.eval.metric, point.submission.pause_at
    result = point.folder.read_result()
    if result and step is not None and result.step >= step:
        # A run that another sweep took past this step may have been validated only later.
        rows = (row for row in read_rows(point.folder.metrics) if row["step"] >= step)
        if row := next((row for row in rows if metric in row), None):
            return row[metric]
    return result.metrics.get(metric) if result and result.status is Status.FINISHED else None
