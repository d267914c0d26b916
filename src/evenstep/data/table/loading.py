"""From the settings to splits: read, parse, divide, fit on the training rows, and encode."""

from collections.abc import Collection

from evenstep.config.files import setting_of
from evenstep.config.tables import Scaling, Table
from evenstep.data.codec import Loaded, Wishes
from evenstep.data.holdout import split_indices
from evenstep.data.table.codec import Codec, parse_like
from evenstep.data.table.encoders import Categories, Numbers
from evenstep.data.table.parsing import Parser
from evenstep.data.table.raw import quoted
from evenstep.data.table.reading import check_reading, read_table
from evenstep.data.table.rows import Rows, settle_gaps
from evenstep.data.table.schema import Schema, choose_columns, find_objections, parse_by_content
from evenstep.errors import UsageError, listing


def load(settings: Table, wishes: Wishes, codec: Codec | None = None) -> Loaded:
    if wishes.task == "causal_lm":
        raise UsageError("task=causal_lm needs text. Set data=text, or choose another task.")
    notes: list[str] = []
    check_reading(settings)
    parsers = {split: _open(settings, split, notes) for split in settings.sources}
    objections = [text for parser in parsers.values() for text in parser.table.objections]
    main = parsers.pop("train")

    if codec is None:
        _check_sheet_is_used(settings, [main, *parsers.values()])
        schema = choose_columns(settings, main, notes)
        rows = parse_by_content(schema, main, wishes.task, notes)
        objections += find_objections(settings, schema, rows, wishes.task)
        parts = _divide(settle_gaps(rows, settings.missing, schema.targets, notes), settings)
        codec = _fit(settings, schema, parts["train"])
        parts |= {split: _parse(codec, each, settings, notes) for split, each in parsers.items()}
        codec = _with_all_classes(codec, parts.values(), notes)
    else:
        parts = _divide(_parse(codec, main, settings, notes), settings)
        parts |= {split: _parse(codec, each, settings, notes) for split, each in parsers.items()}

    splits = {split: codec.encode(rows, notes) for split, rows in parts.items() if len(rows)}
    return Loaded(
        splits, codec, codec.summary, tuple(dict.fromkeys(notes)), objections=tuple(objections)
    )


def _open(settings: Table, split: str, notes: list[str]) -> Parser:
    options = settings.read_options(split)
    table = read_table(setting_of(split), settings.sources[split], settings.target, options)
    notes += table.notes
    return Parser(table, settings.decimal)


def _check_sheet_is_used(settings: Table, parsers: list[Parser]) -> None:
    if settings.sheet and not any(parser.table.has_sheets for parser in parsers):
        raise UsageError(f"data.sheet={settings.sheet}: only xlsx files have sheets. Leave it out.")


def _parse(codec: Codec, parser: Parser, settings: Table, notes: list[str]) -> Rows:
    rows = parse_like((*codec.inputs, *codec.target_encoders), parser)
    targets = [encoder.name for encoder in codec.target_encoders]
    return settle_gaps(rows, settings.missing, targets, notes)


def _divide(rows: Rows, settings: Table) -> dict[str, Rows]:
    if settings.val_path:
        return {"train": rows}
    indices = split_indices(len(rows), settings.holdout, settings.split_seed)
    return {split: rows.take(chosen) for split, chosen in indices.items()}


def _fit(settings: Table, schema: Schema, train: Rows) -> Codec:
    def categories(name: str) -> Categories:
        return Categories.fit(name, [train], as_written=name in schema.categorical)

    inputs = tuple(
        Numbers.fit(name, train, settings.scaling) if train.is_numeric(name) else categories(name)
        for name in schema.inputs
    )
    outputs: Categories | tuple[Numbers, ...]
    if train.is_numeric(schema.targets[0]):
        scaling: Scaling = "standard" if settings.scale_targets else "none"
        outputs = tuple(Numbers.fit(name, train, scaling) for name in schema.targets)
    elif settings.scale_targets:
        outputs = categories(schema.targets[0])
    else:
        raise UsageError("data.scale_targets=false: classes are never scaled. Leave it out.")
    return Codec(inputs=inputs, outputs=outputs, missing=settings.missing, decimal=settings.decimal)


def _with_all_classes(codec: Codec, parts: Collection[Rows], notes: list[str]) -> Codec:
    """Also those that training lacks: to leave their rows out would flatter the scores."""
    if not isinstance(trained := codec.outputs, Categories):
        return codec
    classes = Categories.fit(trained.name, parts, trained.as_written)
    if classes.width < 2:
        raise UsageError(
            f"data.target={classes.name}: every row holds {quoted(classes.labels[0])}, so there "
            "is nothing to tell apart. Name another column, or add rows of other classes."
        )
    if untrained := [quoted(label) for label in classes.labels if label not in trained.labels]:
        notes.append(f"No training row has these classes of {classes.name}: {listing(untrained)}.")
    return codec.model_copy(update={"outputs": classes})
