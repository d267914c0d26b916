"""From a draft to the settings that its file states, and to all settings, validated."""

from typing import Any

from evenstep.config.layout import make_layout
from evenstep.config.settings import GROUPS, REQUIRED, SECTIONS, Settings
from evenstep.config.validation import validate
from evenstep.importers.draft import Draft
from evenstep.importers.reading import Tree

_USUAL_CHOICES = {
    "task": "classification",
    "optimizer": "adamw",
    "scheduler": "constant",
    "precision": "fp32",
    "parallel": "ddp",
    "hardware": "auto",
    "wandb": "auto",
}
_STAND_INS = {"model": "mlp", "data": "digits", "scheduler": "constant", "optimizer.lr": 1e30}
"""For what is required, so that the rest can be validated. Any other is given a 1."""
_ALWAYS_STATED = (
    *("seed", "train.remainder", "train.clip_norm", "checkpoint.every", "checkpoint.keep"),
    *("optimizer.lr", "optimizer.weight_decay", "optimizer.betas", "optimizer.eps"),
    *("scheduler.warmup", "scheduler.end_lr", "model.layers", "model.heads", "model.width"),
    *("task", "optimizer", "scheduler", "precision"),
)
"""A reader looks for these, also where the source's default happens to be Evenstep's."""


def stated(draft: Draft) -> dict[str, Any]:
    """By dotted key, without what only repeats a default of Evenstep's."""
    choices = _USUAL_CHOICES | draft.settings
    defaults = _USUAL_CHOICES | Settings.defaults()
    kinds = {group: GROUPS[group].get(str(choices.get(group))) for group in GROUPS}
    for name, section in (SECTIONS | kinds).items():
        for key, value in section.defaults().items() if section else ():
            defaults.setdefault(f"{name}.{key}", list(value) if type(value) is tuple else value)
    defaults["hardware.devices"] = 1
    order = {key: index for index, key in enumerate(defaults)}
    return {
        key: value
        for key, value in sorted(draft.settings.items(), key=lambda item: order.get(item[0], -1))
        if key in _ALWAYS_STATED or key not in defaults or value != defaults[key]
    }


def resolved(settings: dict[str, Any]) -> Tree:
    """Nested as in config.yaml, with `???` where a value is required."""
    required = [key for key, value in settings.items() if value == REQUIRED]
    checked = validate(complete(settings))
    if "train.batch_size" not in required:
        make_layout(checked)
    config: Tree = checked.stored() | {"root": settings.get("root", "runs"), "fresh": checked.fresh}
    for key in required:
        section, _, name = key.partition(".")
        config[section][name or "name"] = REQUIRED
        if key in ("model", "data"):
            config[section] = {"name": REQUIRED}
    return config


def complete(settings: dict[str, Any]) -> Tree:
    """Returns the settings nested, with stand-ins for those that are required."""
    stand_ins = {key: _stand_in(key) for key, value in settings.items() if value == REQUIRED}
    return nested(_USUAL_CHOICES | settings | stand_ins)


def nested(settings: dict[str, Any]) -> Tree:
    tree: Tree = {}
    for key, value in settings.items():
        section, _, name = key.partition(".")
        if name or section in _USUAL_CHOICES or section in GROUPS:
            tree.setdefault(section, {})[name or ("mode" if key == "wandb" else "name")] = value
        else:
            tree[key] = value
    return tree


def _stand_in(key: str) -> object:
    return _STAND_INS.get(key, "1" if key.endswith(("path", "pretrained", "repo")) else 1)
