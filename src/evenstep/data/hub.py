"""Hugging Face data sets, named as `hf:NAME`, `hf:NAME:SUBSET` and either with `@SPLIT`."""

from typing import Any

from evenstep.config.files import HUB
from evenstep.errors import UsageError, needs

_USUAL_SPLITS = {"data.path": "train", "data.val_path": "validation", "data.test_path": "test"}


def is_hub(source: str) -> bool:
    return source.startswith(HUB)


def open_hub(key: str, source: str, streaming: bool = False) -> Any:
    """A `datasets.Dataset`, or with `streaming` an `IterableDataset`."""
    datasets = needs("datasets", "huggingface", f"{key}={source}")
    rest, _, split = source.removeprefix(HUB).partition("@")
    name, _, subset = rest.partition(":")
    try:
        return datasets.load_dataset(
            name,
            subset or None,
            split=split or _USUAL_SPLITS.get(key, "train"),
            streaming=streaming,
        )
    except Exception as error:  # The library has a type of its own for each cause.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UsageError(
            f"{key}={source} cannot be loaded: {cause}. Write hf:NAME, hf:NAME:SUBSET or "
            "hf:NAME@SPLIT."
        ) from None
