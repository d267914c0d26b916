"""inputs.json: the record of all that a run has read, as a build system keeps one."""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self

from evenstep.errors import UsageError
from evenstep.runs.result import check_format

FORMAT = 1

Kind = Literal["files", "folders", "listings", "modules", "written"]
KINDS: tuple[Kind, ...] = ("files", "folders", "listings", "modules", "written")


@dataclass
class Inputs:
    """The inputs of a run. Each table of a `Kind` is keyed by absolute path."""

    key: str | None = None
    """The id that the run's settings and fingerprints give. A later version has another run id."""
    workdir: str = field(default_factory=os.getcwd)
    values: dict[str, str] = field(default_factory=dict)
    """Digests of what is in memory, such as the data's encoding, by what messages call it."""
    files: dict[str, str | None] = field(default_factory=dict)
    """A digest and a stamp, with a space between. None for a file that was sought in vain."""
    folders: dict[str, str | None] = field(default_factory=dict)
    """The digest of each folder or glob that counts whole. None if it is too large for that."""
    listings: dict[str, list[str]] = field(default_factory=dict)
    """The names in each folder that was listed."""
    modules: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The `name` that each is imported by, or None, with its `outline`."""
    written: dict[str, bool] = field(default_factory=dict)
    """The files and folders that the run's code has made, changed or removed."""

    def table(self, kind: Kind) -> dict[str, Any]:
        table: dict[str, Any] = getattr(self, kind)
        return table

    def entries(self) -> Iterator[tuple[Kind, str, Any]]:
        return ((kind, path, value) for kind in KINDS for path, value in self.table(kind).items())

    def add(self, other: "Inputs") -> None:
        """Takes in the other's entries. Of two for one path, the earlier stays."""
        for kind in KINDS:
            setattr(self, kind, other.table(kind) | self.table(kind))

    def moved(self, relocate: Callable[[str], str]) -> "Inputs":
        tables: Any = {k: {relocate(p): v for p, v in self.table(k).items()} for k in KINDS}
        return Inputs(self.key, values=self.values, **tables)

    def without_outputs(self) -> "Inputs":
        """Leaves out what the run wrote itself, and the named folders that it wrote into."""
        if not self.written:
            return self
        holders = {str(up) for path in self.written for up in Path(path).parents}

        @cache
        def is_made(path: str) -> bool:
            above = path.rpartition(os.sep)[0]
            return path in self.written or bool(above and is_made(above))

        tables: Any = {
            kind: {
                path: value
                for path, value in self.table(kind).items()
                if not is_made(path) and not (kind == "folders" and path in holders)
            }
            for kind in KINDS
        }
        return Inputs(self.key, self.workdir, self.values, **tables | {"written": self.written})

    def dumps(self) -> str:
        """The same text for the same inputs, so that the jobs of a sweep are checked as one."""
        by_folder: dict[str, dict[str, str | None]] = {}
        for path, entry in self.files.items():
            folder, _, name = path.rpartition(os.sep)
            by_folder.setdefault(folder, {})[name] = entry
        head = json.dumps({"format": FORMAT, "key": self.key, "values": self.values})
        read = {kind: self.table(kind) for kind in KINDS} | {"files": by_folder}
        body = json.dumps({"workdir": self.workdir, **read}, sort_keys=True)
        return f'{head[:-1]},\n"read": {body}}}\n'

    @classmethod
    def loads(cls, text: bytes, file: Path, head_only: bool = False) -> Self:
        """The first line has the `key` and the `values`, and can be read without the long rest."""
        try:
            tree = json.loads(text.partition(b",\n")[0] + b"}" if head_only else text)
            check_format(file, tree["format"], FORMAT)
            read = tree.get("read", {})
            folders = read.pop("files", {}).items()
            files = {f"{at}{os.sep}{n}": v for at, names in folders for n, v in names.items()}
            return cls(tree["key"], values=dict(tree["values"]), files=files, **read)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UsageError(
                f"{file} is damaged, so what the run read cannot be checked. Put back an intact "
                "copy, or remove it if none of that has changed."
            ) from None

    @classmethod
    def key_in(cls, file: Path) -> str | None:
        return cls.loads(file.read_bytes(), file, head_only=True).key if file.exists() else None

    @classmethod
    def read(cls, file: Path) -> Self | None:
        return cls.loads(file.read_bytes(), file) if file.exists() else None
