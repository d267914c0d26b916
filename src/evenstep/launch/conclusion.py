"""What a sweep says at its end."""

import hashlib
import logging
import os
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from evenstep.config.quoting import as_argument
from evenstep.errors import UsageError
from evenstep.launch.points import Placement, Point, label_of
from evenstep.report.comparison import Question
from evenstep.report.writing import PAGE, compare, write_report
from evenstep.runs.folder import shown
from evenstep.runs.ranking import rank
from evenstep.runs.result import Status
from evenstep.runs.status import RunState
from evenstep.tracking.board import tally
from evenstep.tracking.logs import format_number

log = logging.getLogger(__name__)

_LEADERS = 5


def conclude(placement: Placement, states: Sequence[RunState], is_complete: bool) -> None:
    pairs = list(zip(placement.points, states, strict=True))
    unplaced = placement.refused | placement.crashed
    counts = Counter(state.status for state in states) + Counter({Status.FAILED: len(unplaced)})
    never_started = sum(not state.folder.path.exists() for state in states)
    counts -= Counter({Status.INTERRUPTED: never_started})
    parts = filter(None, [tally(counts), never_started and f"{never_started:,} not started"])
    log.info("\n%s.", ", ".join(map(str, parts)))

    for text in dict.fromkeys(placement.crashed.values()):
        log.error("%s", text.rstrip())
    for choice, text in unplaced.items():
        log.info("Failed: %s\n  %s", label_of(choice), text.strip().splitlines()[-1])
    for point, state in pairs:
        if state.status is Status.FAILED:
            log.info("Failed: %s\n  %s\n  %s", point.label, state.detail, shown(point.folder.log))
        if state.unsent:
            log.info("Not uploaded: %s\n  %s", point.label, state.unsent)
    # Failed jobs do not keep the others from being compared.
    has_ended = is_complete or all(s.status.is_final or s.status is Status.FAILED for s in states)
    is_reported = has_ended and len(states) > 1 and not any(s.status.is_active for s in states)
    _show_leaders(pairs, 1 if is_reported else _LEADERS)

    if states:
        common = Path(os.path.commonpath([state.folder.path for state in states]))
        where = shlex.quote(as_argument(shown(common)))
        if is_reported:
            # Named after its runs, so that another sweep's report stays.
            names = repr(sorted(state.folder.path.name for state in states))
            _report(states, common / f"report-{hashlib.sha256(names.encode()).hexdigest()[:6]}")
        if any(state.status.is_active for state in states):
            log.info(
                "Follow with `evenstep status %s`; stop with `evenstep cancel %s`.", where, where
            )
        else:
            log.info("The runs are in %s.", where)
    if not is_complete or counts[Status.FAILED]:
        log.info("The same command does what is left.")


def _report(states: Sequence[RunState], out: Path) -> None:
    """Without the figures, which would take longer than a small sweep does."""
    try:
        comparison = compare((state.folder for state in states), Question())
        log.info("\n%s\n", write_report(comparison, out, with_figures=False))
    except UsageError as error:
        log.warning("There is no report: %s", error)
    else:
        log.info("The report is %s. `evenstep report` also draws figures.", shown(out / PAGE))


def _show_leaders(pairs: Sequence[tuple[Point, RunState]], count: int) -> None:
    evals = {point.job.settings.eval.metric: point.job.settings.eval for point, _ in pairs}
    if len(evals) != 1:
        return
    ((metric, settings),) = evals.items()

    def score(state: RunState) -> float | None:
        is_finished = state.status is Status.FINISHED
        return state.result.metrics.get(metric) if state.result and is_finished else None

    standings = rank([(p.configuration, score(s)) for p, s in pairs], settings.higher_is_better)
    for place, standing in enumerate(standings[:count]):
        spread = "" if standing.sd is None else f", SD {standing.sd:.2g}"
        seeds = f"n = {len(standing.values)}"
        if standing.lacking:
            seeds += f" of {len(standing.values) + standing.lacking}"
        numbers = f"{metric} {format_number(standing.mean)}{spread}, {seeds}"
        name = label_of(standing.configuration)
        log.info("%s %s%s", "     " if place else "Best:", numbers, f": {name}" * bool(name))
