"""Evenstep's local queue and Slurm submission as a Hydra launcher, for other sweepers to call."""

from collections.abc import Sequence
from dataclasses import dataclass

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig

from evenstep.compose.app import App
from evenstep.launch.dispatcher import Dispatcher
from evenstep.launch.jobs import run_job
from evenstep.launch.points import place
from evenstep.launch.worker import JobFailedError
from evenstep.runs.result import Status
from evenstep.runs.status import RunState, survey
from evenstep.sweep.definition import Sweep


@dataclass(frozen=True)
class SweeperTask:
    """The task function that another sweeper gets. Evenstep's launcher takes the app from it."""

    app: App

    def __call__(self, _config: DictConfig) -> float:
        """Only a launcher other than Evenstep's calls this, inside the job."""
        job = self.app.job(list(HydraConfig.get().overrides.task))
        folder = run_job(job, isolate=True).folder
        value = _value(survey([folder])[0], job.settings.eval.metric) if folder else None
        if not isinstance(value, float):
            raise value or JobFailedError("The job could not be started.")
        return value


def launch_for_sweeper(
    app: App, batch: Sequence[Sequence[str]], config: DictConfig
) -> list[JobReturn]:
    """Waits for the jobs. Each returns its final `eval.metric`, or NaN if it has none."""
    choices = [tuple(overrides) for overrides in batch]
    sweep = Sweep(None, tuple(config.hydra.overrides.hydra), (), None, {}, None)
    points = place(app, sweep, list(dict.fromkeys(choices))).points
    dispatcher = Dispatcher(len(choices), stock=None)
    states = dispatcher.run(points, wait_for_all=True)
    if dispatcher.was_interrupted:
        raise KeyboardInterrupt
    dispatcher.upload(points, states)
    values = {
        point.choice: _value(state, point.job.settings.eval.metric)
        for point, state in zip(points, states, strict=True)
    }
    returns = []
    for choice in choices:
        value = values.get(choice, JobFailedError("The job could not be started."))
        status = JobStatus.FAILED if isinstance(value, Exception) else JobStatus.COMPLETED
        returns.append(JobReturn(choice, status=status, _return_value=value))
    return returns


def _value(state: RunState, metric: str) -> float | Exception:
    if state.status is Status.FAILED:
        return JobFailedError(state.detail)
    if state.unsent:
        return JobFailedError(state.unsent)
    is_finished = state.result and state.status is Status.FINISHED
    value = state.result.metrics.get(metric) if state.result and is_finished else None
    return float("nan") if value is None else value
