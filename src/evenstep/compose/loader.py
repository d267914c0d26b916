"""What Hydra's own commands, sweepers and launchers get when they ask for a config."""

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_search_path import ConfigSearchPath
from hydra.types import RunMode
from omegaconf import DictConfig, open_dict

from evenstep.compose.composer import Composer
from evenstep.compose.overrides import parse


class ConfigLoader(ConfigLoaderImpl):
    """Stock Hydra composes the `hydra` node, and the `Composer` all the rest."""

    def __init__(self, search_path: ConfigSearchPath) -> None:
        super().__init__(search_path)
        self.composer = Composer(search_path)

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        chosen, _, for_hydra = self.composer.sort(overrides)
        fixed = [text for text in overrides if not parse(text).is_sweep_override()]
        composition = self.composer.compose(overrides if run_mode is RunMode.RUN else fixed)
        given = _for_stock_hydra([*composition.hydra_choices, *chosen, *for_hydra])
        config = super().load_configuration(
            config_name, given, run_mode, from_shell, validate_sweep_overrides
        )
        with open_dict(config):
            for key in [key for key in config if key != "hydra"]:
                del config[key]
            config.merge_with(composition.tree)
        own = [text for text in overrides if not parse(text).is_hydra_override()]
        config.hydra.overrides.task = _for_stock_hydra(own)
        return config


def _for_stock_hydra(overrides: list[str]) -> list[str]:
    return [str(parse(text).input_line) for text in overrides]
