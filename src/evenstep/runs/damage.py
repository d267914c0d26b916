"""What a start does about a record or final weights that are not as they were written."""

import logging
import time

from evenstep.errors import UsageError
from evenstep.runs.checkpoints import saved_in
from evenstep.runs.files import Digest, sha256
from evenstep.runs.folder import RunFolder, shown
from evenstep.runs.result import Status

log = logging.getLogger(__name__)


def check_record(folder: RunFolder, written: Digest, step: int, accept_gaps: bool) -> None:
    """The record must begin with what had been `written` by that step."""
    if Digest.of(folder.metrics, written.size) != written:
        _report_record(folder, step, accept_gaps)


def check_ended_run(folder: RunFolder, accept_gaps: bool) -> None:
    """Damaged weights are set aside, so that the run makes them anew from its last checkpoint."""
    result = folder.read_result()
    if not result or not result.status.is_final:
        return
    if result.record and result.record != (found := Digest.of(folder.metrics)):
        _report_record(folder, result.step, accept_gaps)
        result.record = found
        result.write(folder.result)
    if result.status is not Status.FINISHED or not folder.weights.exists():
        return
    if result.weights_sha256 not in (None, sha256(folder.weights)):
        problem = f"{shown(folder.weights)} fails its checksum"
        if not saved_in(folder.checkpoints):
            raise UsageError(
                f"{problem}, and the run has no checkpoint. Put back an intact copy, or remove "
                "the file to train again."
            )
        aside = folder.path / f"damaged-{time.time_ns()}-{folder.weights.name}"
        folder.weights.rename(aside)
        log.warning("%s. It is kept as %s, and written anew.", problem, aside.name)


def _report_record(folder: RunFolder, step: int, accept_gaps: bool) -> None:
    fate = "is damaged or cut short" if folder.metrics.exists() else "is missing"
    problem = f"{shown(folder.metrics)} {fate}: it is not the record written up to step {step:,}"
    if not accept_gaps:
        raise UsageError(
            f"{problem}. Put back an intact copy, or add log.accept_gaps=true to go on with the "
            "rows that are left."
        )
    log.warning("%s. The rows that are left are kept.", problem)
