"""Runs jobs through a launcher that the user chose with `hydra/launcher=`."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig

from evenstep.compose.app import App
from evenstep.compose.overrides import parse
from evenstep.config.job import Job
from evenstep.errors import UsageError
from evenstep.launch.points import Point
from evenstep.launch.sharing import restore_threads
from evenstep.launch.worker import JobFailedError, run_submitted
from evenstep.runs.result import Status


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
