"""Sweep files: finding one by name, and what it may hold."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from evenstep.compose import BUILT_IN_SWEEPS
from evenstep.config import yaml_files
from evenstep.config.duration import Unit
from evenstep.config.fields import (
    BadSettingError,
    Float,
    Length,
    PositiveInt,
    Section,
    Seed,
    Several,
    written,
)
from evenstep.config.validation import validate_as
from evenstep.errors import UsageError, choices


class Halving(Section):
    rungs: Several[Length] = written(("10%", "30%"))
    """Where the trials are compared, as shares of the run."""
    factor: Annotated[Float, Field(gt=1)] = 3.0
    """One in this many goes on from each rung."""

    @model_validator(mode="after")
    def _check_rungs(self) -> Self:
        shares = [rung.amount for rung in self.rungs if rung.unit is Unit.PERCENT]
        if not shares or shares != sorted({r.amount for r in self.rungs}) or shares[-1] >= 100:
            reason = "list rising shares of the run below 100%, such as [10%, 30%]"
            raise BadSettingError("rungs", [str(rung) for rung in self.rungs], reason)
        return self


class Search(Section):
    method: Literal["tpe", "random"] = "tpe"
    trials: PositiveInt
    """Configurations to try. Raise it to extend a search."""
    round: PositiveInt | None = None
    """Trials that are drawn and run together. By default 4 for `tpe`, and all for `random`."""
    seed: Seed = 0
    """Seeds the draws."""
    space: dict[str, Any] = Field(min_length=1)
    """Settings, each with a list of values or a range."""


class SweepFile(Section):
    experiment: str | None = None
    settings: dict[str, Any] = Field(default={})
    """The same for every job."""
    grid: dict[str, Any] = Field(default={})
    """With a `search`, only `seed`."""
    search: Search | None = None
    halving: Halving | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_empty_sections(cls, tree: Mapping[str, Any]) -> Any:
        """`halving:` or `halving: true` asks for its defaults."""
        empty = {key for key in ("settings", "grid", "halving") if tree.get(key, 0) in (None, True)}
        return {key: {} if key in empty else value for key, value in tree.items()}


def sweep_folders(config_dirs: Sequence[Path]) -> list[Path]:
    """The user's come first."""
    beside = [place / "sweeps" for path in config_dirs for place in (path, path.absolute().parent)]
    return [*beside, Path("sweeps"), Path("conf/sweeps"), BUILT_IN_SWEEPS]


def find_sweep(name: str, folders: Sequence[Path]) -> Path:
    files = [Path(name)] if name.endswith(yaml_files.SUFFIXES) else []
    files += [
        folder / f"{name}{suffix}" for folder in folders for suffix in ("", *yaml_files.SUFFIXES)
    ]
    if file := next((file for file in files if len(file.name) < 255 and file.is_file()), None):
        return file
    known = {file.stem for folder in folders for file in folder.glob("*.y*ml")}
    raise UsageError(
        f"sweep={name}: there is no such sweep. {choices(name, sorted(known))} "
        "Files of your own go in ./sweeps."
    )


def read_sweep_file(path: Path) -> SweepFile:
    if not (tree := yaml_files.read_mapping(path)):
        raise UsageError(f"{path} is empty. Give it a grid or a search.")
    try:
        return validate_as(SweepFile, tree)
    except UsageError as error:
        raise UsageError(f"In {path}: {error}") from None
