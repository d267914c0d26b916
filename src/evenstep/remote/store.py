"""A folder in an fsspec store. Transfers go in blocks, each of which is a sign of life."""

import posixpath
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from evenstep.errors import UsageError, needs
from evenstep.remote.errands import Alive

_BLOCK_BYTES = 16 * 2**20
_MOST_BLOCKS = 9000
"""S3 takes 10,000 for one file."""


class Store:
    def __init__(self, url: str, alive: Alive) -> None:
        if url.startswith(("s3://", "s3a://")):
            needs("s3fs", "remote", "S3")
        fsspec = needs("fsspec", "remote", "A URL")
        self._system, self._root = fsspec.url_to_fs(url)
        self._system.invalidate_cache()
        self._alive = alive
        alive(0)

    @property
    def local_path(self) -> Path | None:
        """The folder, if the store is this machine's file system."""
        return Path(self._root) if getattr(self._system, "local_file", False) else None

    def is_file(self) -> bool:
        return bool(self._system.info(self._root)["type"] == "file")

    def listing(self) -> dict[str, dict[str, Any]]:
        """What the store knows of each file below this folder, such as its `size`."""
        found = self._system.find(self._root, detail=True)
        self._alive(0)
        return {posixpath.relpath(path, self._root): info for path, info in found.items()}

    def children(self) -> list[str]:
        """Returns the names of the files and folders directly in this folder."""
        return [posixpath.basename(p.rstrip("/")) for p in self._system.ls(self._root, False)]

    def version(self, name: str = "") -> str:
        """Changes when the file does."""
        self._alive(0)
        return str(self._system.ukey(self._path(name)))

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self._system.cat_file(self._path(name)))
        except FileNotFoundError:
            return None

    def download(self, name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        source = self._system.open(self._path(name), "rb", block_size=_BLOCK_BYTES)
        with source, target.open("wb") as file:
            while block := source.read(_BLOCK_BYTES):
                file.write(block)
                self._alive(0)

    def write(self, name: str, source: BinaryIO, size: int) -> None:
        path, block_bytes = self._path(name), max(_BLOCK_BYTES, size // _MOST_BLOCKS)
        # Object stores have no folders, and asking for one would create a mistyped bucket.
        if not self._system.async_impl:
            self._system.makedirs(posixpath.dirname(path), exist_ok=True)
        with self._system.open(path, "wb", block_size=block_bytes) as file:
            while size and (block := source.read(min(size, block_bytes))):
                file.write(block)
                size -= len(block)
                self._alive(0)
        self._alive(0)

    def replace(self, name: str, source: BinaryIO, size: int) -> None:
        """Leaves the old content or the new. A write that is cut short may leave a part."""
        draft = f"{name}.partial"
        self.write(draft, source, size)
        self._alive(size / _BLOCK_BYTES)
        self._system.mv(self._path(draft), self._path(name))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._system.rm_file(self._path(name))
        if not self._system.async_impl and "/" in name:
            with suppress(OSError):  # It is not empty yet.
                self._system.rmdir(posixpath.dirname(self._path(name)))
        self._alive(0)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else str(self._root)


def inside(folder: Path, name: str) -> Path:
    """A store's names are not trusted."""
    if name.startswith("/") or ".." in name.split("/"):
        raise UsageError(f"it names a file outside of the run: {name}")
    return folder / name
