"""Works with Hydra's plugins: its own launchers, and other sweepers."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig

from evenstep.compose.app import App
from evenstep.compose.overrides import parse
from evenstep.config.job import Job
from evenstep.errors import UsageError
from evenstep.launch.dispatcher import Dispatcher
from evenstep.launch.jobs import JobFailedError, run_job, run_submitted
from evenstep.launch.points import Point, place, restore_threads
from evenstep.runs.result import Status
from evenstep.runs.status import RunState, survey
from evenstep.sweep.definition import Sweep

# Runs jobs through a launcher that the user chose with `hydra/launcher=`.


@dataclass(frozen=True)
class _Task:
    jobs: list[Job]

    def __call__(self, _composed_again: DictConfig) -> None:
        """Runs the job as it was submitted, whatever the files say by now."""
        outcome = run_submitted(self.jobs[HydraConfig.get().job.num], isolate=True)
        status, reason = outcome.ending
        if status is Status.FAILED:
            raise JobFailedError(reason)
        if reason == signal.SIGUSR2.name and callable(requeue := signal.getsignal(signal.SIGUSR2)):
            requeue(signal.SIGUSR2, None)  # submitit's handler, now that all ranks have saved.
        if status is Status.PAUSED and reason in signal.Signals.__members__:
            # On a return, submitit would take the half-done job for a finished one.
            raise SystemExit(0)


def run_with_stock_launcher(app: App, config: DictConfig, points: Sequence[Point]) -> bool:
    """Whether it got through them."""
    restore_threads()
    launcher = Plugins.instance().instantiate_launcher(
        hydra_context=HydraContext(config_loader=app.loader, callbacks=Callbacks(config)),
        task_function=_Task([point.job for point in points]),
        config=config,
    )
    overrides = [
        [a for a in app.without_flags(p.job.arguments) if not _is_hydras(a)] for p in points
    ]
    try:
        launcher.launch(overrides, initial_job_idx=0)
    except SystemExit:
        return False
    except RuntimeError as error:  # How submitit reports a job that was refused, killed or lost.
        raise UsageError(f"hydra/launcher gave up: {str(error).strip()}") from None
    return True


def _is_hydras(override: str) -> bool:
    return parse(override).is_hydra_override()


# Evenstep's local queue and Slurm submission as a Hydra launcher, for other sweepers to call.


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
