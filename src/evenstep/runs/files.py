"""Atomic writes, which leave the old content or the new after a crash, and checksums of files."""

import hashlib
import json
import math
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_CHUNK = 2**20


@dataclass(frozen=True)
class Digest:
    """The size and checksum of a file that grows. Unlike SHA-256, a CRC can be continued."""

    size: int = 0
    crc32: int = 0

    @staticmethod
    def of(path: Path, most: float = math.inf) -> "Digest":
        """Returns the digest of a file's first `most` bytes. A missing file counts as empty."""
        digest = Digest()
        with suppress(FileNotFoundError), path.open("rb") as file:
            while chunk := file.read(int(min(_CHUNK, most - digest.size))):
                digest = digest.plus(chunk)
        return digest

    def plus(self, data: bytes) -> "Digest":
        return Digest(self.size + len(data), zlib.crc32(data, self.crc32))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a new file or folder, and then renames that to `path`.

    A folder at `path` must be empty or gone by then. On an error, nothing is left of the draft.
    """
    # A name of its own, since several ranks or jobs may write the same path at once.
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield draft
        sync(draft)
        draft.replace(path)
    finally:
        remove(draft)


def remove(path: Path) -> None:
    """Removes a file, a link or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Writes a text file atomically."""
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file, or an empty one if the file is missing or damaged."""
    try:
        tree = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return tree if isinstance(tree, dict) else {}


def sync(path: Path) -> None:
    """Flushes a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def strict_json(value: Any, indent: int | None = None) -> str:
    """Returns `value` as JSON, with null for NaN and infinity."""
    return json.dumps(_finite(value), indent=indent, allow_nan=False)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
