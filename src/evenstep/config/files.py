"""What the settings of all data that comes from the user's files have in common."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from evenstep.config.decoding import UTF8, encoding_named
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

_SPLITS = ("train", "val", "test")
_ONCE_GUESSED = ("cp1252", "iso8859-1", "utf-16-le", "utf-16-be")
"""What the files of a run may be in, if it was stored without `data.encoding`."""


def _place(source: str) -> str:
    return source if source.startswith(HUB) else absolute(source)


def _check_holdout(holdout: float) -> float:
    if holdout >= 1 and not holdout.is_integer():
        raise ValueError("write a share below 1, such as 0.1, or a whole count")
    return holdout


def _read_header(header: object) -> object:
    """Hydra leaves yes and no as words, and one name needs no brackets."""
    if isinstance(header, str):
        header = {"yes": True, "no": False, "none": False}.get(header.lower(), [header])
    if header is None or isinstance(header, bool):
        return header
    if isinstance(header, list | tuple) and all(isinstance(n, str | int | float) for n in header):
        names = [" ".join(str(name).split()) for name in header]
        if names and all(names) and len(set(names)) == len(names):
            return names
    raise ValueError("write true, false, or a different name for each column, as in [a,b,c]")


Encoding = Annotated[str, AfterValidator(encoding_named)]
Header = Annotated[bool | tuple[str, ...] | None, BeforeValidator(_read_header)]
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


@dataclass(frozen=True)
class ReadOptions:
    """How the files of one split, or the input of `evenstep predict`, are read."""

    encoding: str = UTF8
    header: Header = None
    sheet: str | None = None
    split: str = "train"
    optional: tuple[str, ...] = ()
    """The names in `header` whose columns a file may lack, as new inputs lack the targets."""
    may_be_wider: bool = False
    """Whether `header` only numbers the columns, so that a file may have more."""


class TextualData(FileData):
    """The settings of data whose files may be text: tables and texts, but not images."""

    encoding: Annotated[Encoding, Unhashed] = UTF8
    """The encoding of text files, such as `windows-1251` or `shift_jis`. A byte-order mark
    overrules it."""
    val_encoding: Annotated[Encoding | None, Unhashed] = None
    """The encoding of `val_path`, where it differs."""
    test_encoding: Annotated[Encoding | None, Unhashed] = None
    """The encoding of `test_path`, where it differs."""
    header: Annotated[Header, Unhashed] = None
    """For CSV, TSV and xlsx files without a header: the columns' names, or `false` for `column1`,
    `column2` and so on. `true` accepts a header that looks like data."""

    def read_options(self, split: str) -> ReadOptions:
        encoding = getattr(self, key_of(split, "encoding")) or self.encoding
        return ReadOptions(encoding, self.header, split=split)

    def encodings_after(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the encoding settings of a stored run whose data settings get `changes`.

        A file that is named anew never inherits an encoding: nearly any bytes decode in one such
        as Windows-1251, so a UTF-8 file would turn into nonsense without an error.
        """
        given = changes.get("encoding")
        has_new = any(changes.get(key_of(split, "path")) for split in _SPLITS)
        is_known = "encoding" in self.model_fields_set or not _was_guessed(given)
        found = {}
        for split in _SPLITS:
            path, key = key_of(split, "path"), key_of(split, "encoding")
            if split != "train" and (key in changes or not changes.get(path, getattr(self, path))):
                found[key] = changes.get(key)
            elif path in changes:
                found[key] = given or UTF8
            else:
                stored = self.read_options(split).encoding
                found[key] = stored if has_new and is_known else given or stored
        main = found.pop("encoding")
        return {"encoding": main} | {k: None if v == main else v for k, v in found.items()}

    @model_validator(mode="after")
    def _check_encodings(self) -> Self:
        self.refuse_unless(self.val_path, "data.val_path", "val_encoding")
        self.refuse_unless(self.test_path, "data.test_path", "test_encoding")
        return self


def _was_guessed(name: object) -> bool:
    try:
        return encoding_named(str(name)) in _ONCE_GUESSED
    except ValueError:
        return False


def key_of(split: str, setting: str) -> str:
    """Returns a split's own form of a setting, such as `val_path` for `path`."""
    return setting if split == "train" else f"{split}_{setting}"


def setting_of(split: str) -> str:
    return f"data.{key_of(split, 'path')}"
