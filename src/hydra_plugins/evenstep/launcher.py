"""Offers Evenstep's local queue and Slurm submission to Hydra's sweepers."""

from collections.abc import Sequence
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from omegaconf import DictConfig

ConfigStore.instance().store(
    group="hydra/launcher",
    name="evenstep",
    node={"_target_": f"{__name__}.EvenstepLauncher"},
    provider="evenstep",
)


class EvenstepLauncher(Launcher):
    """The Hydra plugin through which another sweeper starts jobs on Evenstep's launchers."""

    def setup(self, *, hydra_context: Any, task_function: Any, config: DictConfig) -> None:
        self._function, self._config = task_function, config

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> list[JobReturn]:
        # Hydra imports this module in every application that is installed beside Evenstep.
        from evenstep.launch.sweepers import launch_for_sweeper

        return launch_for_sweeper(self._function, job_overrides, self._config)
