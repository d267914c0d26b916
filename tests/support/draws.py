"""Random commands, drawn from the schema. A new setting takes part without being listed here."""

import functools
import random
from typing import Literal, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from evenstep.compose.overrides import spell
from evenstep.config.layout import make_layout
from evenstep.config.settings import GROUPS, SECTIONS, validate
from evenstep.errors import UsageError
from tests.support import streams, toys


def _own(name, **arguments):
    return {"_target_": name, **arguments}


_SEQUENCES = _own(f"{toys.PREFIX}.sequences", length=8)
_TOKENS = {"name": "random_tokens", "context": 8, "vocabulary": 16, "samples": 30, "val_samples": 9}
_GPT = {"name": "gpt", "layers": 2, "width": 16}
_PROBLEMS = [
    (_GPT, _SEQUENCES, "causal_lm"),
    (_GPT | {"experts": 4}, _SEQUENCES, "causal_lm"),
    (_GPT, _TOKENS, "causal_lm"),
    (_own(f"{toys.PREFIX}.Noisy"), _own(f"{toys.PREFIX}.augmented"), None),
    ({"name": "mlp", "hidden": [8]}, _own(f"{toys.PREFIX}.augmented"), None),
    ({"name": "linear"}, _own(f"{toys.PREFIX}.ids", train=25), "regression"),
    ({"name": "linear"}, _own(f"{streams.PREFIX}.counters", train=25), "regression"),
]
_ON_TWO = [{}, {"tensor": 2}, {"pipeline": 2}, {"context": 2}]

_LENGTHS = ["1epoch", "1.5epochs", "0.01epochs", "30%", "100%", "150%", "20samples", "100tokens"]
_NUMBERS = [0, 1, 2, 3, 7, 50, 1e-30, 0.001, 0.5, 0.999, 1.5, 1e30, -0.5]
_LISTS = [[], [0, 1], [1, 2], [2, 50], [0.0, 0.0], [0.5, 0.9], [None, 0.1], ["30%", "1epoch"]]
_VALUES = [None, *_NUMBERS, *_LENGTHS, *_LISTS, "1s", "1M", "1G"]
_PATTERNS = [["*weight"], ["*weight"], ["*.0.*"], ["head.*"]]
_SHORT = [1, 3, 6, "1epoch", "1.5epochs", "0.01epochs", "20samples", "100tokens"]

# Text has no values that its type could tell, and these others must stay small.
_BY_HAND = {
    "train.duration": _SHORT,
    "train.epoch_length": _SHORT,
    "train.batch_size": [1, 2, 7, 12, 64],
    "eval.metric": ["val/accuracy", "val/perplexity", "val/mae"],
    "checkpoint.prefix": ["a"],
    "checkpoint.folder": ["scratch"],
    "log.tensorboard": [True],
    "optimizer.freeze": _PATTERNS,
    "optimizer.adamw_for": _PATTERNS,
    "optimizer.groups": [[{"match": p, "lr": lr}] for p in _PATTERNS for lr in (0, "10%")],
    "scheduler.phases": [[{"duration": d, "end_lr": 0}, {"end_lr": "50%"}] for d in _LENGTHS],
    "parallel.wrap": [["Linear"], ["Linear"], ["LayerNorm", "Block"]],
    "hardware.workers": [1, 2],
    "hardware.threads": [1],
    "model.layers": [1, 3, 4],
    "model.experts": [1, 2, 3, 4],
}
_LEFT_ALONE = {
    *("init", "hub", "wandb", "data", "checkpoint.copy_to", "parallel.timeout", "parallel.plan"),
    *("compile.backend", "compile.cache", "hardware.nodes", "hardware.devices"),
}
_RECKLESS = 0.01
"""The share of settings that stay in although they are sure to be refused."""


def draw(seed, may_compile):
    """The overrides of one short run."""
    chance = random.Random(seed)
    tree = _start(chance)
    kinds = {group: GROUPS[group].get(tree[group].get("name")) for group in GROUPS}
    settings = [
        (section, name, values)
        for section, schema in (SECTIONS | kinds).items()
        if schema and section not in _LEFT_ALONE and (may_compile or section != "compile")
        for name in schema.model_fields
        if (values := _values(section, schema, name))
    ]
    # In the schema's order and twice, since many a setting counts only beside another.
    share = chance.choice([0.05, 0.15, 0.3])
    for section, name, values in settings * 2:
        if chance.random() < share:
            changed = tree | {section: tree.get(section, {}) | {name: chance.choice(values)}}
            if changed.get("compile", {}).get("scope", "none") != "none":
                changed["compile"] = changed["compile"] | {"backend": "eager"}
            if (_suits(changed, name) and _is_valid(changed)) or chance.random() < _RECKLESS:
                tree = changed
    return [word for section, node in tree.items() for word in _overrides(section, node)]


def _start(chance):
    model, data, task = chance.choice(_PROBLEMS)
    devices = chance.choice([1, 2])
    tree = {
        "model": model,
        "data": data,
        "task": {"name": task or "classification"},
        "train": {"batch_size": 12, "duration": 5},
        "hardware": {"name": "cpu", "devices": devices},
    }
    for group in ("optimizer", "scheduler", "precision", "parallel"):
        tree[group] = {"name": chance.choice([kind for kind in GROUPS[group] if kind != "custom"])}
    if devices == 2 and model.get("name") == "gpt":
        tree["parallel"] |= chance.choice(_ON_TWO + [{"expert": 2}] * ("experts" in model))
    if tree["scheduler"]["name"] == "plateau" or chance.random() < 0.5:
        tree["eval"] = {"every": 2}
    return tree


@functools.cache
def _values(section, schema, name):
    key, field = f"{section}.{name}", schema.model_fields[name]
    if name == "name" or key in _LEFT_ALONE:
        return []
    if key in _BY_HAND or field.annotation is bool:
        return _BY_HAND.get(key, [True, False])
    adapter = TypeAdapter(field.rebuild_annotation())
    return [value for value in _VALUES if _fits(adapter, value)] + _words(field.annotation)


def _words(annotation):
    """Those of each `Literal` in a type. They are also tried for a list of them."""
    if get_origin(annotation) is Literal or annotation is bool:
        return list(get_args(annotation) or (True, False))
    return [word for inner in get_args(annotation) for word in _words(inner)]


def _fits(adapter, value):
    try:
        adapter.validate_python(value)
    except ValidationError:
        return False
    return True


def _suits(tree, name):
    """Or else most draws would be refused for the same few reasons, once the data is loaded."""
    if name in ("shuffle_window", "samples_per_epoch"):
        return "streams" in str(tree["data"])
    is_gpt = tree["model"].get("name") == "gpt"
    needs_gpt = name in ("layer_decay", "tensor", "pipeline", "context", "expert")
    return name != "sync_batch_norm" and (is_gpt or not (needs_gpt or "tokens" in str(tree)))


def _is_valid(tree):
    try:
        make_layout(validate(tree))
    except UsageError:
        return False
    return True


def _overrides(section, node):
    if section in GROUPS:
        yield f"{section}={node.get('name', 'custom')}"
    yield from (f"{section}.{key}={spell(value)}" for key, value in node.items() if key != "name")
