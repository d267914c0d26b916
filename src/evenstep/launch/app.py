"""The Hydra application: one command line, composed and then run once or many times."""

import sys
from pathlib import Path

from hydra import version
from hydra._internal.hydra import Hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from evenstep.config.settings import Job
from evenstep.errors import UsageError
from evenstep.launch.compose import Loader, explaining_errors, to_job
from evenstep.launch.sources import PRIMARY, search_path
from evenstep.tracking.logs import log_to_console


class App:
    def __init__(self, overrides: list[str], config_dirs: list[Path]) -> None:
        for folder in config_dirs:
            if not folder.is_dir():
                raise UsageError(f"--config-dir {folder}: there is no such folder.")
        self.overrides = overrides
        self._flags = [word for folder in config_dirs for word in ("--config-dir", str(folder))]
        import_from_working_folder()
        log_to_console()
        version.setbase("1.3")
        with explaining_errors():
            folders = [*config_dirs, *_hydra_searchpath(overrides), *_working_conf()]
            self.loader = Loader(search_path(folders))
        self.hydra = Hydra(task_name="evenstep", config_loader=self.loader)
        GlobalHydra.instance().clear()
        GlobalHydra.instance().initialize(self.hydra)

    def wants_multirun(self) -> bool:
        return "hydra.mode=MULTIRUN" in self.overrides

    def compose(self, mode: RunMode = RunMode.RUN) -> DictConfig:
        with explaining_errors():
            return self.loader.load_configuration(PRIMARY, self.overrides, mode)

    def job(self, config: DictConfig, overrides: list[str]) -> Job:
        HydraConfig.instance().set_config(config)
        settings = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
        return to_job(settings, [*self._flags, *overrides])


def import_from_working_folder() -> None:
    """`python run.py` would look beside run.py, and the `evenstep` script nowhere."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, here)


def _working_conf() -> list[Path]:
    return [Path("conf")] if Path("conf").is_dir() else []


def _hydra_searchpath(overrides: list[str]) -> list[Path]:
    """Hydra would put these folders behind the built-in one."""
    given = [
        override for override in overrides if override.lstrip("+").startswith("hydra.searchpath=")
    ]
    values = [override.value() for override in OverridesParser.create().parse_overrides(given)]
    entries = [str(entry) for value in values if isinstance(value, list) for entry in value]
    return [Path(e.removeprefix("file://")) for e in entries if not e.startswith("pkg://")]
