"""The `callbacks` section: the built-in callbacks' settings, and users' own under any name."""

import re
from collections.abc import Mapping
from typing import Annotated

from pydantic import BeforeValidator, Field, SerializeAsAny

from evenstep.config.fields import (
    BadSettingError,
    BelowOne,
    Implemented,
    NonNegative,
    PositiveInt,
    Registry,
    Section,
    Several,
    Target,
)
from evenstep.errors import choices


class BuiltInCallback(Implemented):
    """A callback that its name in the section chooses. It is built as `implementation(self)`."""


CALLBACKS = Registry[BuiltInCallback]()


@CALLBACKS.register("ema")
class Ema(BuiltInCallback):
    """An exponential moving average of the weights, scored as `val_ema/…` and `test_ema/…`."""

    implementation = "evenstep.train.callbacks.ema:Ema"

    decay: BelowOne = 0.999
    """The share of the average that each step keeps."""


def of_average(metric: str) -> str:
    """Returns the name that a metric has for the averaged weights, such as `val_ema/loss`."""
    return metric.replace("/", "_ema/", 1)


@CALLBACKS.register("norms")
class Norms(BuiltInCallback):
    """Logs the norms of each layer's weights, gradients and updates."""

    implementation = "evenstep.train.callbacks.norms:Norms"

    every: PositiveInt | None = None
    """The steps from one measurement to the next. By default those of `log.every`."""


@CALLBACKS.register("samples")
class Samples(BuiltInCallback):
    """Logs the text that a language model generates at each validation."""

    implementation = "evenstep.train.callbacks.samples:Samples"

    prompts: Annotated[Several[str], Field(min_length=1)]
    """The texts to continue."""
    max_tokens: PositiveInt = 100
    """The most tokens to add to each."""
    temperature: Annotated[NonNegative, Field(le=100)] = 0.8
    """At 0, each token is the likeliest."""


def _validate_one(node: object) -> object:
    assert isinstance(node, Mapping)
    return (Target if "_target_" in node else CALLBACKS[node["name"]]).model_validate(node)


def _chosen(section: object) -> object:
    """Returns the entries that are on, with each built-in one's name filled in."""
    if not isinstance(section, Mapping | None):
        raise ValueError("give each callback a name, as in +callbacks.NAME._target_=my_module.Mine")
    chosen = {}
    for name, given in (section or {}).items():
        if given is None or given is False:
            continue
        node = {} if given is True else given
        if not re.fullmatch(r"[\w-]+", str(name)):
            raise BadSettingError(name, given, "a name has only letters, digits, _ and -")
        if not isinstance(node, Mapping):
            reason = f"this is a section. Set its keys, as in +callbacks.{name}.KEY=VALUE"
            raise BadSettingError(name, given, reason)
        if "_target_" not in node and name not in CALLBACKS:
            own = f"For one of your own, add +callbacks.{name}._target_=my_module.MyCallback"
            reason = f"there is no such built-in callback. {choices(name, CALLBACKS)} {own}"
            raise BadSettingError(name, given, reason)
        if "_target_" not in node and node.get("name", name) != name:
            raise BadSettingError(f"{name}.name", node["name"], "there is no such setting")
        chosen[str(name)] = node if "_target_" in node else {"name": name, **node}
    return chosen


Callbacks = Annotated[
    dict[str, Annotated[SerializeAsAny[Section], BeforeValidator(_validate_one)]],
    BeforeValidator(_chosen),
]
"""Each callback's settings by its name, in the order in which they run."""
