"""The Hydra application: one command line, composed and then run once or many times."""

import io
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from importlib import resources
from pathlib import Path

from hydra import version
from hydra._internal.hydra import Hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override
from hydra.types import RunMode
from omegaconf import DictConfig

from evenstep.compose.composer import explaining_errors, interpolate, resolve
from evenstep.compose.loader import ConfigLoader
from evenstep.compose.overrides import parse
from evenstep.compose.sources import PRIMARY, search_path
from evenstep.config import credentials
from evenstep.config.job import Job
from evenstep.config.settings import validate
from evenstep.errors import UsageError
from evenstep.masking import masked


class App:
    def __init__(self, overrides: list[str], config_dirs: list[Path]) -> None:
        for folder in config_dirs:
            if not folder.is_dir():
                raise UsageError(f"--config-dir {folder}: there is no such folder.")
        import_from_working_folder()
        self.overrides, self.config_dirs = overrides, config_dirs
        self._flags = [word for folder in config_dirs for word in ("--config-dir", str(folder))]
        version.setbase("1.3")
        self.loader = ConfigLoader(
            search_path([*config_dirs, *_searchpath(overrides), *_working_conf()])
        )
        self.hydra = Hydra(task_name="evenstep", config_loader=self.loader)
        GlobalHydra.instance().clear()
        GlobalHydra.instance().initialize(self.hydra)

    def job(self, overrides: list[str]) -> Job:
        composition = self.loader.composer.compose(overrides)
        if "${hydra:" in repr(composition.tree):
            HydraConfig.instance().set_config(self.hydra_config(overrides))
        tree = credentials.conceal(composition.tree, resolve(composition.tree))
        objections = credentials.objections(composition.tree, tree, overrides)
        arguments, notes = (*self._flags, *overrides), tuple(composition.notes.values())
        return Job(validate(tree), arguments, notes, objections=objections)

    @contextmanager
    def hiding_secrets(self) -> Iterator[None]:
        """Keeps secrets out of what Hydra prints of the config, even if it resolves that."""
        written = resolved = self.loader.composer.compose(self.overrides).tree
        with suppress(UsageError):  # An incomplete config may be shown too.
            resolved = interpolate(written)
        with suppress(UsageError):  # It has those that are written out masked.
            credentials.objections(written, written, ())
        names = credentials.secret_variables(written, resolved)
        references = {name: credentials.reference(name) for name in names}
        with env_override(references), redirect_stdout(io.StringIO()) as printed:
            yield
        print(masked(printed.getvalue()), end="")

    def asks_for_sweep(self) -> bool:
        """Without `-m`. Stock Hydra would ignore a launcher then, and run the job here."""
        if any(parse(text).key_or_group == "sweep" for text in self.overrides):
            return True
        config = self.hydra_config_if_set(self.overrides)
        return config is not None and (
            config.hydra.mode == RunMode.MULTIRUN
            or config.hydra.runtime.choices["hydra/launcher"] != "evenstep"
        )

    def without_flags(self, arguments: Sequence[str]) -> Sequence[str]:
        """The overrides among a job's arguments."""
        return arguments[len(self._flags) :]

    def hydra_config(self, overrides: list[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        """The whole config as Hydra would hand it to an application. This is slow."""
        with explaining_errors():
            return self.loader.load_configuration(PRIMARY, overrides, mode)

    def hydra_config_if_set(self, overrides: list[str]) -> DictConfig | None:
        """None unless the user's files or overrides have set something of Hydra's own."""
        fixed = [text for text in overrides if not parse(text).is_sweep_override()]
        is_set = self.loader.composer.compose(fixed).configures_hydra
        return self.hydra_config(fixed, RunMode.MULTIRUN) if is_set else None


def import_from_working_folder() -> None:
    """`python run.py` would look beside run.py, and the `evenstep` script nowhere."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, here)


def _working_conf() -> list[Path]:
    return [Path("conf")] if Path("conf").is_dir() else []


def _searchpath(overrides: list[str]) -> list[Path]:
    """Hydra would put the folders of `hydra.searchpath` behind the built-in one."""
    values = [o.value() for o in map(parse, overrides) if o.key_or_group == "hydra.searchpath"]
    entries = [str(entry) for value in values if isinstance(value, list) for entry in value]
    return [_folder_of(entry) for entry in entries]


def _folder_of(entry: str) -> Path:
    if not entry.startswith("pkg://"):
        return Path(entry.removeprefix("file://"))
    try:
        return Path(str(resources.files(entry.removeprefix("pkg://").replace("/", "."))))
    except ImportError as error:
        raise UsageError(f"hydra.searchpath: {entry} cannot be imported ({error}).") from None
