"""From a source to one raw table, whatever its format and however many files it has."""

from collections.abc import Collection
from pathlib import Path

from evenstep.config.files import ReadOptions
from evenstep.config.tables import Table
from evenstep.data.columns import find_column
from evenstep.data.hub import is_hub
from evenstep.data.sources import check_options_are_used, find_files, format_of
from evenstep.data.table import typed
from evenstep.data.table.delimited import read_delimited
from evenstep.data.table.raw import RawTable
from evenstep.errors import UsageError, listing

FORMATS = (".csv", ".tsv", ".parquet", ".jsonl", ".ndjson", ".xlsx", ".npz")
"""What is taken from a folder. A file that is named directly may have a looser extension."""
DELIMITED = (".csv", ".tsv", ".tab", ".txt", ".dat", ".data", "")
JSON_LINES = (".jsonl", ".ndjson", ".json")
WORKBOOKS = (".xlsx", ".xlsm")


def check_reading(settings: Table) -> None:
    check_options_are_used(settings, FORMATS, with_header=(*DELIMITED, *WORKBOOKS))


def read_table(
    key: str, source: str, expected: Collection[str] = (), options: ReadOptions | None = None
) -> RawTable:
    """`key` is the setting that names `source`. `expected` columns help to find the header."""
    options = options or ReadOptions()
    if is_hub(source):
        table = typed.read_hub(key, source)
    else:
        files, notes = find_files(key, source, FORMATS)
        table = read_file(files[0], expected, options)
        for file in files[1:]:
            table.extend(read_file(file, expected, options))
        table.notes[:0] = notes
    is_complete = len(table) and all(find_column(name, table.columns) for name in expected)
    if table.objections and not is_complete:  # This is the cause of the error that would follow.
        raise UsageError(table.objections[0])
    if not (len(table) and table.columns):
        raise UsageError(f"{key}={source}: this table has no rows. Add a row for each sample.")
    return table


def read_file(file: Path, expected: Collection[str], options: ReadOptions) -> RawTable:
    kind = format_of(file)
    if kind in DELIMITED:
        return read_delimited(file, expected, options)
    if kind in JSON_LINES:
        return typed.read_json_lines(file, options)
    if kind in WORKBOOKS:
        return typed.read_workbook(file, expected, options)
    if kind in (".parquet", ".pq"):
        return typed.read_parquet(file)
    if kind == ".npz":
        return typed.read_npz(file, expected)
    raise UsageError(f"{file} is in no known table format. Save it as one of {listing(FORMATS)}.")
