"""`-m`: Hydra's sweepers and launchers, with every point validated before the first starts."""

from dataclasses import dataclass

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from evenstep.config.settings import Job
from evenstep.config.validation import validate
from evenstep.launch.app import App, import_from_working_folder
from evenstep.launch.compose import explaining_errors
from evenstep.launch.jobs import check_launch, run_job
from evenstep.launch.sources import PRIMARY
from evenstep.runs.result import Status


class JobFailedError(Exception):
    pass


@dataclass
class HydraTask:
    def __call__(self, config: DictConfig) -> float | None:
        import_from_working_folder()
        job = Job(
            validate(OmegaConf.to_container(config, resolve=True)),
            tuple(HydraConfig.get().overrides.task),
        )
        outcome = run_job(job, isolate=True)
        if outcome.ending.status is Status.FAILED:
            raise JobFailedError(outcome.ending.reason)
        if outcome.signals:
            raise SystemExit(0)
        result = outcome.folder.read_result() if outcome.folder else None
        return result.metrics.get(job.settings.eval.metric) if result else None


def multirun(app: App) -> int:
    config = app.hydra_config(app.overrides, RunMode.MULTIRUN)
    with explaining_errors():
        overrides = OverridesParser.create(app.loader).parse_overrides(
            list(config.hydra.overrides.task)
        )
        for point in BasicSweeper.split_arguments(overrides, None)[0]:
            check_launch(app.job(point))
    try:
        app.hydra.multirun(PRIMARY, HydraTask(), app.overrides)
    except JobFailedError:
        return 1
    return 0
