"""One run, without `-m`."""

from hydra._internal.callbacks import Callbacks
from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig

from evenstep.config.settings import Job
from evenstep.launch.jobs import Outcome, run_job
from evenstep.launch.sources import PRIMARY


def run_once(job: Job, config: DictConfig) -> Outcome:
    """Hydra's own `run` would make an output folder and take over logging. Its callbacks do run."""
    if not config.hydra.callbacks:
        return run_job(job)
    callbacks = Callbacks(config)
    callbacks.on_run_start(config=config, config_name=PRIMARY)
    callbacks.on_job_start(config=config, task_function=run_job)
    outcome = run_job(job)
    returned = JobReturn(job.arguments, config, status=JobStatus.COMPLETED, _return_value=outcome)
    callbacks.on_job_end(config=config, job_return=returned)
    callbacks.on_run_end(config=config, config_name=PRIMARY, job_return=returned)
    return outcome
