import json

import pytest

from evenstep.importers.conversion import import_file
from tests.support.lab import REPOSITORY

SHARED = REPOSITORY.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the files in ../shared")

SMALL = (
    "model=mlp model.hidden=[4] data=digits task=classification hardware=cpu hardware.devices=1 "
    "hardware.workers=0 hardware.prefetch=null parallel.tensor=1 parallel.pipeline=1"
)
"""A model, data and hardware that any imported experiment can run with."""


def imported(folder, tree, trainer=None, devices=None):
    """`tree` is a mapping, or the text of a YAML file."""
    file = folder / "source.yaml"
    file.write_text(tree if isinstance(tree, str) else json.dumps(tree))
    return import_file(file, trainer, devices)


def setting(config, key):
    """A group's key gives its choice."""
    section, _, name = key.partition(".")
    if not isinstance(config[section], dict):
        return config[section]
    return config[section].get(name or ("mode" if section == "wandb" else "name"))
