"""Loads the data that the settings name."""

import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from torch.utils.data import IterableDataset

from evenstep.config.data import FileData, setting_of
from evenstep.config.fields import Implemented, Section, Target
from evenstep.config.targets import bind
from evenstep.data.batches import Indexed
from evenstep.data.codec import Codec, Loaded, LoadOptions
from evenstep.data.sources import check_are_apart
from evenstep.data.splits import Data, Split, size_of
from evenstep.data.streams import OwnStream
from evenstep.errors import UsageError, choices
from evenstep.seeding import seed_host

_SPLIT = re.compile(r"train|(val|test)(_[\w-]+)?")


def load_data(
    settings: Section, options: LoadOptions | None = None, codec: Codec | None = None
) -> Data:
    """Returns the data that the settings name. With a run's `codec`, nothing is fitted anew."""
    if isinstance(settings, FileData):
        if not settings.splits_may_nest:
            check_are_apart({setting_of(split): at for split, at in settings.sources.items()})
        options = options or LoadOptions()
        data = Data(reader_of(settings.name).load(settings, options, codec))
        if options.task == "binary" and (labels := data.targets.labels):
            data.summary += f", of which {labels[-1]} is the positive one"
        return data
    if isinstance(settings, Target):
        return Data(Loaded(_load_own(settings)))
    assert isinstance(settings, Implemented)
    splits = settings.import_implementation()(settings)
    return Data(splits if isinstance(splits, Loaded) else Loaded(splits))


def reader_of(kind: str) -> Any:
    """Returns the package with the `load` and the `Codec` for `data=<kind>`."""
    return import_module(f"evenstep.data.{kind}")


def _load_own(settings: Target) -> dict[str, Split]:
    """Returns the splits that the user's `data._target_` gives."""
    make = bind("data", settings)
    # A random split or synthetic data must be the same for every seed, rank and restart.
    seed_host(0)
    splits = make()
    setting = f"data._target_={settings.target}"
    if not isinstance(splits, Mapping) or splits.get("train") is None:
        found = f"the keys {list(splits)}" if isinstance(splits, Mapping) else type(splits).__name__
        raise UsageError(
            f"{setting} returned {found}. It must return a dict of data sets, such as "
            '{"train": ..., "val": ...}.'
        )
    splits = {split: dataset for split, dataset in splits.items() if dataset is not None}
    for split, dataset in splits.items():
        if not _SPLIT.fullmatch(str(split)):
            hint = choices(str(split), ("train", "val", "test", "val_NAME", "test_NAME"))
            raise UsageError(f"{setting} returned a split {split}. {hint}")
        if split.endswith("_ema"):
            raise UsageError(f"{setting}: {split} names the scores of callbacks.ema. Rename it.")
        if isinstance(dataset, IterableDataset):
            splits[split] = OwnStream(dataset)
        elif not isinstance(dataset, Indexed):
            raise UsageError(
                f"{setting}: the {split} split is {type(dataset).__name__}. Return a Dataset with "
                "__len__ and __getitem__, or an IterableDataset."
            )
    if size_of(splits["train"]) == 0:
        raise UsageError(f"{setting}: the train split is empty. Check the data's arguments.")
    return splits
