"""copy.json: the files that make up a run's copy. Writing it is what makes an upload count."""

import io
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from evenstep.errors import UsageError
from evenstep.remote.contents import checkpoint_of, resumable
from evenstep.remote.store import Store
from evenstep.runs.folder import RunFolder
from evenstep.runs.result import check_format

FORMAT = 1
INDEX = "copy.json"


@dataclass
class Index:
    is_final: bool = False
    """Whether the run has nothing left to do."""
    files: dict[str, tuple[int, str]] = field(default_factory=dict)
    """The size of each, and a stamp that changes with its content."""

    @property
    def step(self) -> int:
        """Of the newest checkpoint, or −1."""
        return max(resumable(self.files), default=-1)

    @classmethod
    def read(cls, store: Store) -> Self:
        """Without what the store has lost. The names in it stand in for an index that is gone."""
        text, listing = store.read(INDEX), store.listing()
        if text is not None and INDEX not in listing:  # fsspec may swallow the error.
            raise UsageError("its files cannot be listed")
        sizes = {name: info["size"] for name, info in listing.items()}
        try:
            tree = json.loads(text or b"")
            check_format(Path(INDEX), tree["format"], FORMAT)
            listed = {name: (size, stamp) for name, (size, stamp) in tree["files"].items()}
            is_final = bool(tree["is_final"])
        except (ValueError, KeyError, TypeError, AttributeError):
            whole = resumable(sizes).values()
            names = [n for n in sizes if checkpoint_of(n) in (None, *whole) and n != INDEX]
            return cls(False, {n: (sizes[n], "") for n in names if not n.endswith(".partial")})
        changed = {name for name, (size, _) in listed.items() if sizes.get(name) != size}
        broken = set(map(checkpoint_of, changed)) - {None}
        # The record and the log may be ahead of the index, if an upload was cut short.
        files = {
            name: (sizes[name], "") if name in changed else entry
            for name, entry in listed.items()
            if name in sizes and checkpoint_of(name) not in broken
        }
        return cls(is_final and len(files) == len(listed), files)

    def stamp(self, name: str) -> str:
        """Returns a file's stamp, which is empty if the file is missing or damaged."""
        return self.files.get(name, (0, ""))[1]

    def write(self, store: Store) -> None:
        text = json.dumps({"format": FORMAT, **asdict(self)}, indent=1).encode()
        store.replace(INDEX, io.BytesIO(text), len(text))


def is_copy(folder: RunFolder) -> bool:
    """Whether a local folder is a run's copy, in which nothing has been trained."""
    return (folder.path / INDEX).exists() and not folder.lock.exists()


def check_destination(store: Store, folder: RunFolder) -> None:
    """Refuses to treat the folder in which a run trains as a copy."""
    if not (path := store.local_path):
        return
    is_own = path.resolve() == folder.path.resolve()
    if is_own or (RunFolder(path).lock.exists() and not (path / INDEX).exists()):
        whose = "this run's own folder" if is_own else "another run's folder, and no copy"
        raise UsageError(f"{path} is {whose}. Choose a checkpoint.copy_to outside of the runs")
