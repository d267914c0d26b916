"""From a source to one raw table, whatever its format and however many files it has."""

from collections.abc import Collection
from pathlib import Path

from evenstep.data.hub import is_hub
from evenstep.data.sources import find_files, format_of
from evenstep.data.table import typed
from evenstep.data.table.delimited import read_delimited
from evenstep.data.table.raw import RawTable
from evenstep.errors import UsageError, listing

FORMATS = (".csv", ".tsv", ".parquet", ".jsonl", ".ndjson", ".xlsx", ".npz")
"""What is taken from a folder. A file that is named directly may have a looser extension."""


def read_table(
    key: str, source: str, expected: Collection[str] = (), sheet: str | None = None
) -> RawTable:
    """`key` is the setting that names `source`. `expected` columns help to find the header."""
    if is_hub(source):
        table = typed.read_hub(key, source)
    else:
        files, notes = find_files(key, source, FORMATS)
        table = _read_file(files[0], expected, sheet)
        for file in files[1:]:
            table.extend(_read_file(file, expected, sheet))
        table.notes[:0] = notes
    if not (len(table) and table.columns):
        raise UsageError(f"{key}={source}: this table has no rows. Add a row for each sample.")
    return table


def _read_file(file: Path, expected: Collection[str], sheet: str | None) -> RawTable:
    match format_of(file):
        case ".csv" | ".tsv" | ".tab" | ".txt" | ".dat" | ".data" | "":
            return read_delimited(file, expected)
        case ".jsonl" | ".ndjson" | ".json":
            return typed.read_json_lines(file)
        case ".parquet" | ".pq":
            return typed.read_parquet(file)
        case ".xlsx" | ".xlsm":
            return typed.read_workbook(file, expected, sheet)
        case ".npz":
            return typed.read_npz(file, expected)
    raise UsageError(f"{file} is in no known table format. Save it as one of {listing(FORMATS)}.")
