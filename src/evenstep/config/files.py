"""What the settings of all data that comes from the user's files have in common."""

from typing import Annotated, Self

from pydantic import AfterValidator, model_validator

from evenstep.config.fields import (
    BadSettingError,
    BuiltIn,
    NonNegative,
    Seed,
    Unhashed,
    absolute,
)

HUB = "hf:"
"""Starts the name of a Hugging Face data set, where a path could stand."""


def _place(source: str) -> str:
    return source if source.startswith(HUB) else absolute(source)


def _check_holdout(holdout: float) -> float:
    if holdout >= 1 and not holdout.is_integer():
        raise ValueError("write a share below 1, such as 0.1, or a whole count")
    return holdout


Source = Annotated[str, AfterValidator(_place)]
Holdout = Annotated[NonNegative, AfterValidator(_check_holdout)]


class FileData(BuiltIn):
    path: Annotated[Source, Unhashed]
    """A file, a folder or a glob. The run id follows the content, not the place."""
    val_path: Annotated[Source | None, Unhashed] = None
    """Validation data of its own, in place of a holdout."""
    test_path: Annotated[Source | None, Unhashed] = None
    holdout: Holdout | None = None
    """What is held out for validation: a share below 1, or a count. By default a tenth, and at
    most 10,000 samples."""
    split_seed: Seed | None = 0
    """Picks the held-out samples; `null` holds out the last ones. The run's seed has no say."""

    @property
    def sources(self) -> dict[str, str]:
        """By split."""
        given = {"train": self.path, "val": self.val_path, "test": self.test_path}
        return {split: source for split, source in given.items() if source}

    @model_validator(mode="after")
    def _check_one_split(self) -> Self:
        for key in ("holdout", "split_seed"):
            if self.val_path and getattr(self, key) != self.defaults()[key]:
                reason = "nothing is held out, since data.val_path is set. Keep one of the two"
                raise BadSettingError(key, getattr(self, key), reason)
        return self


def setting_of(split: str) -> str:
    return "data.path" if split == "train" else f"data.{split}_path"
