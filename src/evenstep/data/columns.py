"""Finding a column by a name that may differ in case or spaces."""

from collections.abc import Iterable

from evenstep.errors import UsageError, choices


def plain(name: object) -> str:
    return " ".join(str(name).split()).casefold()


def find_column(name: str, columns: Iterable[str]) -> str | None:
    columns = list(columns)
    if name in columns:
        return name
    return next((column for column in columns if plain(column) == plain(name)), None)


def require_column(key: str, name: str, columns: Iterable[str], where: object) -> str:
    columns = list(columns)
    if (found := find_column(name, columns)) is None:
        raise UsageError(f"{key}={name}: {where} has no such column. {choices(name, columns)}")
    return found
