"""Hydra's composition, taught that the schema knows the keys and their defaults."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import IConfigRepository
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.default_element import ResultDefault
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from evenstep.config.settings import Job
from evenstep.config.validation import default_values, validate
from evenstep.errors import UsageError, choices
from evenstep.launch.sources import CHOOSABLE
from evenstep.launch.switching import switch_kind

_NOTES = "_notes_"
_ASSIGNMENT = re.compile(r"(\+{0,2})([^=~+]+)=(.*)", re.DOTALL)


class Loader(ConfigLoaderImpl):
    def __init__(self, search_path: ConfigSearchPath) -> None:
        super().__init__(search_path)
        self._notes: dict[str, str] = {}
        self._switched: list[str] = []
        self._unswitched: list[ResultDefault] = []

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        overrides = [self._with_right_prefix(override) for override in overrides]
        kept = [override for override in overrides if _key(override) not in CHOOSABLE]
        self._notes = {}
        self._switched = [_key(override) for override in overrides if override not in kept]
        if self._switched:
            self._unswitched = self.compute_defaults_list(
                config_name, kept, RunMode.MULTIRUN
            ).defaults
        config = super().load_configuration(
            config_name, overrides, run_mode, from_shell, validate_sweep_overrides
        )
        self._fill_in_defaults(config)
        return config

    def _with_right_prefix(self, override: str) -> str:
        """Hydra wants a `+` exactly where no file has the key. Here the schema judges keys."""
        if not (match := _ASSIGNMENT.fullmatch(override)) or re.match(r"hydra[./]", match[2]):
            return override
        _, key, value = match.groups()
        if key in CHOOSABLE and not value.startswith("{"):
            return f"{key}={value}"
        if key == "experiment":
            return f"+{key}={value}"
        is_group = key not in CHOOSABLE and self.repository.group_exists(key.partition("@")[0])
        return override if is_group else f"++{key}={value}"

    def _compose_config_from_defaults_list(
        self, defaults: list[ResultDefault], repo: IConfigRepository
    ) -> DictConfig:
        compose = super()._compose_config_from_defaults_list
        config = compose(defaults, repo)

        def node(group: str, files: list[ResultDefault]) -> dict[str, Any]:
            found = _plain(compose([f for f in files if not _is_in(f, "hydra")], repo)).get(group)
            return found if isinstance(found, dict) else {}

        for group in self._switched:
            chosen = node(group, [file for file in defaults if _is_in(file, group)])
            before, merged = node(group, self._unswitched), node(group, defaults)
            if chosen:
                config[group], notes = switch_kind(group, before, chosen, merged)
                self._notes |= notes
        return config

    def _fill_in_defaults(self, config: DictConfig) -> None:
        """So that interpolations can refer to them, and `--cfg job` shows them."""
        tree = {key: _plain(config._get_node(key)) for key in map(str, config) if key != "hydra"}
        defaults = default_values(tree)
        defaults["name"] = config.hydra.runtime.choices.get("experiment") or defaults["name"]
        given = {_key(override) for override in config.hydra.overrides.task}
        with open_dict(config):
            for key, default in defaults.items():
                if not isinstance(default, dict):
                    config[key] = tree.get(key, default)
                elif isinstance(tree.get(key), dict | None):
                    config[key] = (tree.get(key) or {}) | _missing(default, tree.get(key) or {})
            if notes := [text for key, text in self._notes.items() if key not in given]:
                config[_NOTES] = notes


def to_job(config: DictConfig, arguments: list[str]) -> Job:
    with explaining_errors():
        tree = OmegaConf.to_container(config, resolve=True)
    assert isinstance(tree, dict)
    notes = tree.pop(_NOTES, ())
    return Job(validate(_without_gaps(tree)), tuple(arguments), tuple(notes))


@contextmanager
def explaining_errors() -> Iterator[None]:
    """Hydra's and OmegaConf's errors about the user's input, as `UsageError`s."""
    try:
        yield
    except MissingConfigException as error:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        if not error.options:
            raise UsageError(str(error).partition("\n\n")[0].strip()) from None
        hint = choices(name, error.options)
        hint += " For files of your own, add --config-dir DIR." * (group == "experiment")
        raise UsageError(f"{group}={name}: there is no such {group}. {hint}") from None
    except OverrideParseException as error:
        raise UsageError(
            f"{error.override}: this is not of the form key=value. Write lists as [1,2], and "
            "quote text with special characters twice, as in \"key='a (b)'\"."
        ) from None
    except (HydraException, OmegaConfBaseException) as error:
        raise UsageError(_first_lines(error)) from None
    except RecursionError:
        raise UsageError(
            "A config file includes itself. A file of yours hides the built-in one of the same "
            "name, so give it another name to extend that one."
        ) from None


def _first_lines(error: BaseException) -> str:
    cause = error if isinstance(error, OmegaConfBaseException) else error.__cause__
    if not isinstance(cause, OmegaConfBaseException):
        return str(error).strip()
    context = str(error).partition("\n")[0] if cause is not error else ""
    problem = str(cause).partition("\n")[0]
    return ": ".join(filter(None, [context.rstrip(":."), cause.full_key, problem]))


def _key(override: str) -> str:
    return override.lstrip("+").partition("=")[0]


def _is_in(file: ResultDefault, group: str) -> bool:
    return (file.config_path or "").startswith(f"{group}/")


def _plain(node: Any) -> Any:
    return OmegaConf.to_container(node) if OmegaConf.is_config(node) else node._value()


def _missing(defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in defaults.items() if key not in given}


def _without_gaps(tree: Any, path: str = "") -> Any:
    """Hydra's `???` marks a value that the user must give."""
    if tree == "???":
        example = "my_module.MyClass" if path.endswith("_target_") else "VALUE"
        raise UsageError(f"{path} is missing. Set it, as in {path}={example}.")
    if isinstance(tree, dict):
        return {k: _without_gaps(v, f"{path}.{k}".lstrip(".")) for k, v in tree.items()}
    return tree
