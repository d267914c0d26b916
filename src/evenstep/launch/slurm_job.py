"""What each task of a Slurm job runs."""

import logging
import os
import signal
from dataclasses import dataclass
from pathlib import Path

from evenstep.config.hardware import Slurm
from evenstep.config.job import Job
from evenstep.launch.signals import defer_signals, ignore_signals
from evenstep.launch.worker import run_submitted
from evenstep.runs import slurm, uploads
from evenstep.runs.folder import RunFolder
from evenstep.runs.provenance import slurm_job_id
from evenstep.runs.result import Status
from evenstep.tracking.logs import capture_output

log = logging.getLogger(__name__)

_REQUEUE_SIGNALS = (signal.SIGUSR1.name, signal.SIGUSR2.name)


@dataclass(frozen=True)
class SlurmTask:
    job: Job

    def __call__(self) -> None:
        defer_signals()
        signal.signal(signal.SIGCONT, signal.SIG_DFL)
        folder = RunFolder(Path(str(self.job.settings.run_dir)))
        capture_output(folder.log)
        # In a child, so that this process is left to tell if that one is killed.
        outcome = run_submitted(self.job, isolate=True)
        status, reason = outcome.ending
        ignore_signals()
        is_first_task = os.environ["SLURM_PROCID"] == "0"
        has_failed = status is Status.FAILED
        if status is Status.PAUSED and reason in signal.Signals.__members__:
            # The ticket stays, since only Slurm knows whether the job will come back.
            if is_first_task and (reason in _REQUEUE_SIGNALS or _is_being_evicted()):
                self._requeue()
        elif status is Status.FAILED and outcome.signals:
            pass  # Slurm may have killed it for saving too slowly, and be about to requeue it.
        elif status is Status.FAILED or is_first_task:
            folder.ticket.unlink(missing_ok=True)
            has_failed |= uploads.has_failed(folder, self.job.settings)
        # Slurm goes by the exit code. On a return, submitit would also record the job as done.
        raise SystemExit(int(has_failed))

    def _requeue(self) -> None:
        hardware = self.job.settings.hardware
        assert isinstance(hardware, Slurm)
        if int(os.environ.get("SLURM_RESTART_COUNT", 0)) >= hardware.max_requeues:
            log.warning("Not requeued: hardware.max_requeues=%d is used up.", hardware.max_requeues)
            return
        log.info("Requeuing Slurm job %s, which will go on by itself.", slurm_job_id())
        try:
            slurm.call("scontrol", "requeue", str(slurm_job_id()))
        except slurm.SlurmError as error:
            log.warning("%s The same command submits the job again.", error)


def _is_being_evicted() -> bool:
    """SIGTERM also comes with scancel and with Slurm's own requeuing, which need nothing more."""
    try:
        job = slurm.show("job", str(slurm_job_id()))
    except slurm.SlurmError:
        return False
    # A job that ends within the grace time of a pre-emption may count as completed.
    in_grace_time = job.get("JobState") == "RUNNING" and job.get("PreemptTime", "None") != "None"
    return in_grace_time or job.get("Reason") == "TimeLimit"
