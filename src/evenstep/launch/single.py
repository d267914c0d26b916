"""One run, without `-m`."""

import logging

from hydra._internal.callbacks import Callbacks
from hydra.core.utils import JobReturn, JobStatus, env_override
from omegaconf import DictConfig, OmegaConf

from evenstep.compose.sources import PRIMARY
from evenstep.config.job import Job
from evenstep.launch.jobs import JobOutcome, run_job

log = logging.getLogger(__name__)


def run_once(job: Job, config: DictConfig | None) -> JobOutcome:
    """Hydra's own `run` would make an output folder and take over logging, so it is not used."""
    if config is None:
        return run_job(job)
    run_dir = OmegaConf.to_container(config.hydra.run)
    if config.hydra.job.chdir or "outputs/${now:" not in str(run_dir):
        log.warning("hydra.run.dir and hydra.job.chdir have no effect. Use run_dir or root.")
    callbacks = Callbacks(config)
    callbacks.on_run_start(config=config, config_name=PRIMARY)
    with env_override(config.hydra.job.env_set):
        callbacks.on_job_start(config=config, task_function=run_job)
        outcome = run_job(job)
    returned = JobReturn(job.arguments, config, status=JobStatus.COMPLETED, _return_value=outcome)
    callbacks.on_job_end(config=config, job_return=returned)
    callbacks.on_run_end(config=config, config_name=PRIMARY, job_return=returned)
    return outcome
