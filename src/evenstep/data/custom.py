"""A user's own data, through `data._target_`."""

from collections.abc import Mapping

from torch.utils.data import IterableDataset

from evenstep.config.fields import Target
from evenstep.config.targets import bind
from evenstep.data.batches import Indexed
from evenstep.data.splits import Split, size_of
from evenstep.data.streams import OwnStream
from evenstep.errors import UsageError, choices
from evenstep.seeding import seed_host

_SPLITS = ("train", "val", "test")


def load(settings: Target) -> dict[str, Split]:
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
        if split not in _SPLITS:
            raise UsageError(f"{setting} returned a split {split}. {choices(str(split), _SPLITS)}")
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
