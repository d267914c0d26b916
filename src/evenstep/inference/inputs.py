"""Decides how the INPUT of `evenstep predict` is read."""

import os
import re
from collections.abc import Mapping
from typing import Any

from evenstep.config.decoding import UTF8
from evenstep.config.fields import Section
from evenstep.config.files import Encoding, Header, ReadOptions, TextualData
from evenstep.config.tables import DecimalMark, Table
from evenstep.config.validation import show, validate_as
from evenstep.data import table
from evenstep.data.codec import Codec
from evenstep.data.sources import BINARY, formats_in
from evenstep.data.table import reading
from evenstep.data.table.grid import numbered_names
from evenstep.data.text import records
from evenstep.data.text.codec import TextCodec
from evenstep.data.text.source import is_file_name
from evenstep.errors import UsageError, listing


class InputSettings(Section):
    """The `data` settings that can be given for INPUT."""

    encoding: Encoding | None = None
    header: Header = None
    sheet: str | None = None
    decimal: DecimalMark | None = None


class _Overrides(Section):
    data: InputSettings


def input_settings(given: Mapping[str, Any]) -> InputSettings:
    """Validates values that are keyed as on the command line, such as `data.encoding`."""
    known = [f"data.{name}" for name in InputSettings.setting_names()]
    for key, value in given.items():
        if key not in known:
            raise UsageError(f"{key}={show(value)}: predict can set only {listing(known)}.")
    data = {key.removeprefix("data."): value for key, value in given.items()}
    return validate_as(_Overrides, {"data": data}).data


def read_options(
    source: str, given: InputSettings, trained: Section, codec: Codec | None
) -> ReadOptions:
    """Returns the options for `source`, which has the run's columns but its own encoding."""
    for key, value in given.model_dump(exclude_none=True).items():
        if key not in _meaningful(source, codec):
            raise UsageError(f"data.{key}={show(value)} has no effect on this INPUT. Leave it out.")
    if not isinstance(trained, TextualData) or codec is None:
        return ReadOptions(given.encoding or UTF8, given.header)
    # Only the run's own files inherit: a UTF-8 file would decode as Windows-1251 without an error.
    own = (split for split, at in trained.sources.items() if _is_same_place(at, source))
    encoding = given.encoding or next((trained.read_options(s).encoding for s in own), UTF8)
    header = trained.header if given.header is None else given.header
    targets = _columns(codec)[1]
    if header is False:
        header = _training_header(trained, codec)
    is_open = trained.header is False and not isinstance(given.header, tuple)
    return ReadOptions(encoding, header, given.sheet, optional=targets, may_be_wider=is_open)


def _meaningful(source: str, codec: Codec | None) -> set[str]:
    """Returns the settings that decide how `source` is read."""
    if isinstance(codec, table.Codec):
        kinds = formats_in("INPUT", source, reading.FORMATS)
        headed = {*reading.DELIMITED, *reading.WORKBOOKS}
        found = {"decimal"} | ({"sheet"} if kinds & {*reading.WORKBOOKS} else set())
    elif isinstance(codec, TextCodec) and is_file_name(source):
        kinds, headed, found = (
            formats_in("INPUT", source, records.FORMATS),
            {*records.TABLES},
            set(),
        )
    elif codec is None:
        kinds = formats_in("INPUT", source, ()) - {*BINARY}
        headed, found = kinds, set()
    else:
        return set()
    found |= {"encoding"} if kinds - {*BINARY} else set()
    return found | ({"header"} if kinds & headed else set())


def _columns(codec: Codec) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the names of the input columns, and of those that the model predicts."""
    if isinstance(codec, table.Codec):
        return tuple(e.name for e in codec.inputs), tuple(e.name for e in codec.target_encoders)
    assert isinstance(codec, TextCodec)
    form = codec.recipe.form
    return (form.column,), (form.answer,) if form.answer else ()


def _training_header(trained: TextualData, codec: Codec) -> tuple[str, ...]:
    """Returns the columns of an INPUT without a header: as in training, or else just the inputs."""
    inputs, targets = _columns(codec)
    if isinstance(trained.header, tuple):
        return trained.header
    if trained.header is not False:
        return inputs
    named = (*inputs, *targets, *(trained.ignore if isinstance(trained, Table) else ()))
    return numbered_names(max(int(re.sub(r"\D", "", name) or 0) for name in named))


def _is_same_place(one: str, other: str) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)
