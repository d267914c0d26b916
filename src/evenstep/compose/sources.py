"""Where Hydra looks for config files, and how it reads them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from evenstep.compose import BUILT_IN_CONF
from evenstep.config import yaml_files
from evenstep.config.settings import CHOOSABLE
from evenstep.errors import UsageError

PRIMARY = "config"


def search_path(user_folders: Sequence[Path]) -> ConfigSearchPathImpl:
    """Unlike in stock Hydra, the user's files come first, so a built-in never hides one."""
    SourcesRegistry.instance().register(Source)
    path = create_config_search_path(f"{Source.scheme()}://{BUILT_IN_CONF}")
    assert isinstance(path, ConfigSearchPathImpl)
    for folder in reversed(user_folders):
        path.prepend("user", f"{Source.scheme()}://{folder.absolute()}")
    return path


class Source(ConfigSource):
    """A folder of YAML files, read with `yaml_files`."""

    @staticmethod
    def scheme() -> str:
        return "evenstep"

    def load_config(self, config_path: str) -> ConfigResult:
        file = self._file(config_path)
        assert file is not None
        text = yaml_files.read_text(file)
        tree, header = yaml_files.parse_mapping(text, file), self._get_header_dict(text)
        if config_path.startswith("experiment/"):
            # Without this line in its header, Hydra would file the settings under `experiment`.
            header["package"] = header["package"] or "_global_"
            _expand_choices(tree)
        try:
            config = OmegaConf.create(tree)
        except OmegaConfBaseException as error:
            cause = str(error).splitlines()[0]
            raise UsageError(f"{file}: {error.full_key} cannot be read: {cause}.") from None
        return ConfigResult(self.provider, self.full_path(), config, header)

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return "\0" not in config_path and Path(self.path, config_path[:255]).is_dir()

    def is_config(self, config_path: str) -> bool:
        # A config.yaml in the user's folder may belong to another program.
        is_foreign = self.provider == "user" and config_path.removesuffix(".yaml") == PRIMARY
        return not is_foreign and self._file(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        entries = [
            entry for entry in Path(self.path, config_path).iterdir() if entry.name[0] != "."
        ]
        groups = {entry.name for entry in entries if entry.is_dir()}
        configs = {entry.stem for entry in entries if entry.suffix in yaml_files.SUFFIXES}
        by_type = {ObjectType.GROUP: groups, ObjectType.CONFIG: configs}
        return sorted(by_type[results_filter] if results_filter else groups | configs)

    def _file(self, config_path: str) -> Path | None:
        stem = config_path.removesuffix(".yaml").removesuffix(".yml")[:240]
        files = (Path(self.path, stem + suffix) for suffix in yaml_files.SUFFIXES)
        return next((file for file in files if file.is_file()), None)


def _expand_choices(experiment: dict[str, Any]) -> None:
    """`optimizer: sgd` is short for `override /optimizer: sgd` in the defaults list."""
    for group in CHOOSABLE:
        if isinstance(experiment.get(group), str) and "${" not in experiment[group]:
            defaults = experiment.setdefault("defaults", [])
            if isinstance(defaults, list):
                defaults.append({f"override /{group}": experiment.pop(group)})
