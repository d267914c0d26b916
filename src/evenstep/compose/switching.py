"""What becomes of an experiment's settings when the command line picks another kind.

An experiment tuned for SGD must run with `optimizer=adam`, though Adam has no `momentum`.
"""

from typing import Any

from evenstep.config.settings import GROUPS, kind_of
from evenstep.config.validation import show

_SELECTORS = ("name", "_target_")
_TUNED = ("lr", "betas", "eps", "momentum")
"""What means something else, or wants another value, under another optimizer."""


def switch_kind(
    group: str, before: dict[str, Any], chosen: dict[str, Any], merged: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The group's node, and a note on each key that the user should know about.

    `before` is the node without the command line's choice, `chosen` that choice's own file, and
    `merged` what Hydra makes of it, with the experiment on top.
    """
    if group not in GROUPS:
        return merged | chosen, {}
    kinds, old, new = GROUPS[group], kind_of(group, before), kind_of(group, chosen)
    if old == new or old not in kinds or new not in kinds:
        return merged, {}
    old_names, new_names = kinds[str(old)].setting_names(), kinds[str(new)].setting_names()
    node, notes = dict(chosen), {}
    for key, value in merged.items():
        if key in chosen or key in _SELECTORS:
            continue
        setting = f"{group}.{key}={show(value)}"
        # A key that neither kind has is a typing mistake, and is kept for validation to report.
        is_foreign = key not in new_names and (key in old_names or old == "custom")
        if is_foreign or group == "data":
            notes[f"{group}.{key}"] = f"The experiment's {setting} is for {old}, and is dropped."
            continue
        node[key] = value
        if group == "optimizer" and key in _TUNED:
            default = kinds[str(new)].defaults().get(key)
            notes[f"{group}.{key}"] = (
                f"{setting} is inherited from the experiment, which chose it for {old}."
                + f" The default of {new} is {show(default)}." * (new != "custom")
            )
    return node, notes
