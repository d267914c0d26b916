"""Writes docs/settings.md from the schema. A test fails if the page is out of date."""

import ast
import inspect
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import pairwise
from pathlib import Path

import yaml

from evenstep.compose import BUILT_IN_CONF
from evenstep.config.callbacks import CALLBACKS
from evenstep.config.fields import Section
from evenstep.config.optimizers import ParameterGroup
from evenstep.config.parallel import ShardingPlan
from evenstep.config.schedulers import Phase
from evenstep.config.settings import GROUPS, SECTIONS, Settings, show

PAGE = Path(__file__).resolve().parents[1] / "docs" / "settings.md"

_INTRODUCTION = """\
# Settings

A group is chosen with `optimizer=sgd`, and a setting is set with `optimizer.lr=0.1`. Most runs need
only the common settings. After them come all settings, by section and group, where optimizer
arguments without a description mean what they mean in torch. `scripts/settings_reference.py` writes
this page from the schema.
"""
_COMMON_GROUPS = (
    "model",
    "data",
    "task",
    "optimizer",
    "scheduler",
    "precision",
    "hardware",
    "parallel",
)
_COMMON = {
    "train.batch_size": "64",
    "train.duration": "3epochs",
    "train.clip_norm": "1",
    "optimizer.lr": "3e-4",
    "optimizer.weight_decay": "0.1",
    "scheduler.warmup": "5%",
    "eval.every": "1epoch",
    "eval.metric": "val/accuracy",
    "eval.patience": "3",
    "checkpoint.every": "30min",
    "init.path": "runs/first",
    "log.every": "100",
    "hardware.devices": "4",
    "hardware.micro_batch_size": "auto",
    "seed": "1",
    "name": "baseline",
}
"""The settings that most users need, each with a typical value."""
_ENTRIES: dict[str, tuple[str, type[Section]]] = {
    "optimizer": ("optimizer.groups", ParameterGroup),
    "scheduler": ("scheduler.phases", Phase),
    "parallel": ("parallel.plan", ShardingPlan),
}
_HEAD = ("| Setting | Default | Meaning |", "|---|---|---|")


def page() -> str:
    top = [name for name in Settings.model_fields if name not in {*GROUPS, *SECTIONS}]
    lines = [_INTRODUCTION, "## Common settings\n", *_common()]
    lines += ["## Top level\n", *_HEAD, *(_row("", n, Settings) for n in top), ""]
    for name, section in SECTIONS.items():
        lines += [f"## {name}\n", *_table(name, section)]
    for group, kinds in GROUPS.items():
        lines += [f"## {group}\n", *_choices(group, kinds), *_kind_table(group, kinds)]
        if group in _ENTRIES:
            key, entry = _ENTRIES[group]
            lines += [
                f"The keys of {'each entry of ' * (entry is not ShardingPlan)}`{key}`:\n",
                *_table("", entry),
            ]
    for name, callback in CALLBACKS.items():
        rows = (_row(f"callbacks.{name}", key, callback) for key in callback.setting_names()[1:])
        lines += [f"## callbacks.{name}\n", f"{callback.__doc__}\n", *_HEAD, *rows, ""]
    return "\n".join(lines)


def _common() -> Iterator[str]:
    defaults = yaml.safe_load((BUILT_IN_CONF / "config.yaml").read_text())["defaults"]
    usual = {key: name for entry in defaults if entry != "_self_" for key, name in entry.items()}
    yield from ("| Group | Default | Choices |", "|---|---|---|")
    for group in _COMMON_GROUPS:
        default = f"`{usual[group]}`" if usual[group] else "required"
        names = ", ".join(f"`{name}`" for name in GROUPS[group])
        yield f"| [`{group}`](#{group}) | {default} | {names} |"
    yield from ("", f"{_HEAD[0]} Example |", f"{_HEAD[1]}---|")
    for key, example in _COMMON.items():
        prefix, _, name = key.rpartition(".")
        section = GROUPS[prefix][usual[prefix]] if prefix in GROUPS else SECTIONS.get(prefix)
        yield f"{_row(prefix, name, section or Settings)} `{example}` |"
    yield "\nThese defaults are those of each group's default choice.\n"


def _table(prefix: str, section: type[Section]) -> list[str]:
    return [*_HEAD, *(_row(prefix, name, section) for name in section.model_fields), ""]


def _choices(group: str, kinds: Mapping[str, type[Section]]) -> Iterator[str]:
    yield from ("| Choice | What it is |", "|---|---|")
    files = sorted(file.stem for file in (BUILT_IN_CONF / group).iterdir())
    for kind in dict.fromkeys([*kinds, *files]):
        lines = (BUILT_IN_CONF / group / f"{kind}.yaml").read_text().splitlines()
        comment = " ".join(line[2:] for line in lines if line.startswith("# "))
        yield f"| `{group}={kind}` | {comment} |"
    yield ""


def _kind_table(group: str, kinds: Mapping[str, type[Section]]) -> Iterator[str]:
    owners: dict[str, dict[str, list[str]]] = {}
    for kind, section in kinds.items():
        for name in section.model_fields:
            if name != "name":
                owners.setdefault(name, {}).setdefault(_row(group, name, section), []).append(kind)
    if owners:
        yield from (f"{_HEAD[0]} For |", f"{_HEAD[1]}---|")
        for row, names in (item for rows in owners.values() for item in rows.items()):
            yield f"{row} {'all' if len(names) == len(kinds) else ', '.join(names)} |"
        yield ""


def _row(prefix: str, name: str, section: type[Section]) -> str:
    field = section.model_fields[name]
    key = ".".join(filter(None, [prefix, field.alias or name]))
    default = "required" if field.is_required() else f"`{show(field.default)}`"
    bases = [base for base in section.__mro__ if issubclass(base, Section)]
    meaning = next((text for base in bases if (text := _docstrings(base).get(name))), "")
    return f"| `{key}` | {default} | {meaning} |"


@cache
def _docstrings(section: type[Section]) -> dict[str, str]:
    found = {}
    (definition,) = ast.parse(inspect.getsource(section)).body
    assert isinstance(definition, ast.ClassDef)
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(ast.Constant(str(text))):
                found[name] = " ".join(text.split())
    return found


if __name__ == "__main__":
    PAGE.write_text(page())
