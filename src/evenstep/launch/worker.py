"""Runs a queued job, with nobody watching: whatever happens must end up in its folder."""

import logging
from dataclasses import replace
from pathlib import Path

from evenstep.compose.app import import_from_working_folder
from evenstep.config.job import Job
from evenstep.errors import UsageError, listing
from evenstep.launch import submitted_code
from evenstep.launch.jobs import Outcome, run_job
from evenstep.runs.folder import RunFolder, shown
from evenstep.runs.lock import LockedError
from evenstep.runs.result import PEER_FAILED, Ending, Status
from evenstep.tracking.logs import log_to_console

log = logging.getLogger(__name__)


class JobFailedError(Exception):
    """How a failed job is reported to Hydra."""


def run_submitted(job: Job, isolate: bool = False) -> Outcome:
    assert job.submission and job.settings.run_dir
    folder, code = RunFolder(Path(job.settings.run_dir)), job.submission.code
    log_to_console()
    import_from_working_folder()
    submitted_code.import_from(code)
    if changed := [shown(Path(file)) for file in submitted_code.changed_files(code)]:
        note = f"The code in {listing(changed)} has changed since this job was submitted. "
        job = replace(job, notes=(*job.notes, note + "The job runs the code as it was then."))
    try:
        outcome = run_job(job, isolate)
    except LockedError as error:
        log.warning("%s", error)
        return Outcome(Ending(Status.RUNNING), [], [])
    except UsageError as error:
        log.error("Error: %s", error)
        outcome = Outcome(Ending(Status.FAILED, str(error)), [], [])
    status, reason = outcome.ending
    if status is Status.FAILED and reason != PEER_FAILED:
        folder.record_failure(str(reason), job.submission)
    return outcome
