"""Defines one sweep, from its file and the command line together."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from evenstep.compose import BUILT_IN_SWEEPS
from evenstep.compose.app import App
from evenstep.compose.overrides import parse, spell
from evenstep.config import yaml_files
from evenstep.config.fields import (
    BadSettingError,
    Float,
    Length,
    PositiveInt,
    Section,
    Seed,
    Several,
    Unit,
    written,
)
from evenstep.config.job import key_of
from evenstep.config.settings import GROUPS, MAX_JOBS, validate_as
from evenstep.errors import UsageError, choices
from evenstep.sweep import grid
from evenstep.sweep.grid import Axis, Combination, Range, is_range, read_range

# Sweep files


class Halving(Section):
    """A sweep file's `halving` section, which stops the worse trials early."""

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
    """A sweep file's `search` section, which draws trials from a space."""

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
    """The contents of a sweep file."""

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
        """Reads `halving:` or `halving: true` as a section with its defaults."""
        empty = {key for key in ("settings", "grid", "halving") if tree.get(key, 0) in (None, True)}
        return {key: {} if key in empty else value for key, value in tree.items()}


def sweep_folders(config_dirs: Sequence[Path]) -> list[Path]:
    """Returns the folders that may hold sweep files, the user's first."""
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


# The sweep


Space = dict[str, Range | list[str]]
_MOST_LISTED = 10_000


@dataclass(frozen=True)
class Sweep:
    """The overrides that all of a sweep's jobs share, and those that vary."""

    name: str | None
    """The name of its file, if it has one."""
    fixed: tuple[str, ...]
    axes: Sequence[Axis]
    search: Search | None
    space: Space
    halving: Halving | None

    def size(self) -> int:
        return grid.size_of(self.axes) * (self.search.trials if self.search else 1)

    def combinations(self) -> list[Combination]:
        return list(grid.expand(self.axes))

    def overrides(self, combination: Combination) -> list[str]:
        chosen = {key_of(text) for text in combination}
        return [*(text for text in self.fixed if key_of(text) not in chosen), *combination]


def names_a_sweep(overrides: Sequence[str]) -> bool:
    return any(key_of(text) == "sweep" for text in overrides)


def define_sweep(app: App, hydra_params: Sequence[str] = ()) -> Sweep:
    """Returns the sweep that a command line asks for.

    `hydra_params` are those of `hydra.sweeper.params`, which the command line overrides too.
    """
    given = {key_of(text): text for text in (*hydra_params, *app.overrides)}
    name = str(parse(given.pop("sweep")).value()) if "sweep" in given else None
    path = find_sweep(name, sweep_folders(app.config_dirs)) if name else None
    file = read_sweep_file(path) if path else SweepFile()
    is_group = app.composer.is_group
    try:
        own_axes = grid.axes_from_file(file.grid, is_group)
        space = dict(_read_space(file.search.space)) if file.search else {}
    except UsageError as error:
        raise UsageError(f"In {path}: {error}") from None

    # A single choice of a group stays an axis, to keep the grid that the file has for it.
    branching = {axis.name for axis in own_axes if axis.branches}
    swept = [
        key for key, text in given.items() if key in branching or parse(text).is_sweep_override()
    ]
    given_axes = [grid.axis_from_override(parse(given.pop(key)), app.hydra.loader) for key in swept]
    own_fixed = [f"+experiment={file.experiment}"] * bool(file.experiment)
    own_fixed += _flatten(file.settings)
    sweep = Sweep(
        name=Path(name).stem if name else None,
        fixed=tuple(({key_of(text): text for text in own_fixed} | given).values()),
        axes=grid.overridden(own_axes, given_axes, set(given)),
        search=file.search,
        space={key: values for key, values in space.items() if key not in given},
        halving=file.halving,
    )
    _check(sweep)
    return sweep


def _check(sweep: Sweep) -> None:
    for key in map(key_of, sweep.fixed):
        if re.match(r"(search|halving|grid)\.", key):
            raise UsageError(f"{key} is part of a sweep file, not a setting. Edit the file.")
    if sweep.search and (others := [axis.name for axis in sweep.axes if axis.name != "seed"]):
        raise UsageError(
            f"{others[0]} has several values, but beside a search only seed may. "
            "Move it into search.space, or give it one value."
        )
    if sweep.search and not sweep.space:
        raise UsageError("The command line fixes all of search.space. Leave something to search.")
    if sweep.search and (text := next((t for t in sweep.fixed if _is_one_off(t)), None)):
        raise UsageError(f"{text}: a search must find its runs again. Set another root instead.")
    if "seed" in sweep.space:
        raise UsageError("Trials are scored on the mean over seeds. Move seed into the grid.")
    limits = [parse(text).value() for text in sweep.fixed if key_of(text) == "max_jobs"]
    is_given = limits and isinstance(limits[-1], int | float) and limits[-1] < math.inf
    limit: Any = limits[-1] if is_given else MAX_JOBS
    if (size := sweep.size()) > limit:
        raise UsageError(
            f"This sweep has {size:,} jobs, and max_jobs is {limit:,}. "
            f"Make it smaller, or add max_jobs={size}."
        )


def _is_one_off(override: str) -> bool:
    return key_of(override) in ("fresh", "run_dir") and bool(parse(override).value())


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and value:
            yield from _flatten(value, f"{key}.")
        else:
            yield f"{key}={spell(value)}"


def _read_space(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, node in tree.items():
        key = f"{prefix}{name}"
        if is_range(node):
            span = read_range(key, node)
            if (span.count or 0) > _MOST_LISTED:
                raise UsageError(
                    f"search.space lists at most {_MOST_LISTED:,} values of {key}. "
                    "Leave the count out to draw from the whole range."
                )
            yield key, [spell(value) for value in span.values()] if span.count else span
        elif isinstance(node, Mapping):
            if nested := next((choice for choice in node if choice in GROUPS.get(key, ())), None):
                raise UsageError(
                    f"search.space cannot give {key}={nested} settings of its own. List the "
                    f"choices, as in {key}: [{nested}], or run one search for each."
                )
            yield from _read_space(node, f"{key}.")
        elif isinstance(node, list) and node:
            yield key, list(dict.fromkeys(map(spell, node)))
        else:
            raise UsageError(
                f"search.space: give {key} a list, or a range such as {{from: 0, to: 1}}."
            )
