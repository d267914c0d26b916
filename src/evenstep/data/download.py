"""Finding a public data set's files: at `data.path`, on this machine, or by download."""

import gzip
import hashlib
import logging
import sys
import uuid
import zlib
from dataclasses import dataclass
from pathlib import Path

from evenstep.cache import cache_folder
from evenstep.config.problem import DownloadedData
from evenstep.errors import UsageError, listing

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 20
_MAX_BYTES = 500_000_000


@dataclass(frozen=True)
class PublicFiles:
    url: str
    checksums: dict[str, str]
    """SHA-256 of each file's unpacked content, since mirrors compress differently."""
    system_folder: Path | None = None

    def read(self, settings: DownloadedData) -> dict[str, bytearray]:
        """The unpacked content of each file."""
        if settings.path:
            return self._read_own(Path(settings.path))
        return {name: self._read_public(name, settings) for name in self.checksums}

    def _read_own(self, path: Path) -> dict[str, bytearray]:
        """The user's files may differ from the public ones. The run id follows their content."""
        contents = {}
        for name in self.checksums:
            places = [path / name, path / name.removesuffix(".gz")]
            if len(self.checksums) == 1 and not path.is_dir():
                places = [path]
            file = next((place for place in places if place.is_file()), None)
            if file is None:
                raise UsageError(
                    f"data.path={path}: {places[0]} does not exist. Name the folder that holds "
                    f"{listing(self.checksums)}, or leave data.path out for a download."
                )
            if (content := _unpack(file)) is None:
                raise UsageError(f"data.path={path}: {file} is damaged or unreadable. Replace it.")
            contents[name] = content
        return contents

    def _read_public(self, name: str, settings: DownloadedData) -> bytearray:
        cache = cache_folder() / settings.name
        for folder in filter(None, (cache, self.system_folder)):
            if (folder / name).is_file():
                if (content := self._verified(folder / name, name)) is not None:
                    return content
                log.warning("%s fails its checksum, and is not used.", folder / name)
        url = f"{(settings.url or self.url).rstrip('/')}/{name}"
        # A name of its own, since several jobs may fill the same cache at once.
        draft = cache / f".{name}.{uuid.uuid4().hex}"
        try:
            cache.mkdir(parents=True, exist_ok=True)
            _download(url, draft)
            if (content := self._verified(draft, name)) is None:
                raise OSError("the checksum is wrong")
            draft.replace(cache / name)
        except OSError as error:
            raise UsageError(
                f"{url} could not be downloaded: {getattr(error, 'reason', error)}.\n"
                f"Put {listing(self.checksums)} into {cache}, or set data.path to the folder "
                "that holds a copy."
            ) from None
        finally:
            if draft.exists():
                draft.unlink()
        return content

    def _verified(self, file: Path, name: str) -> bytearray | None:
        content = _unpack(file)
        intact = content and hashlib.sha256(content).hexdigest() == self.checksums[name]
        return content if intact else None


def _unpack(file: Path) -> bytearray | None:
    try:
        with file.open("rb") as stored:
            source = gzip.open(stored) if stored.peek(2).startswith(b"\x1f\x8b") else stored  # noqa: SIM115
            content = bytearray()  # It grows in place, and a tensor can then use it as it is.
            while chunk := source.read(2**20):
                content += chunk
        return content
    except (OSError, EOFError, zlib.error):
        return None


def _download(url: str, file: Path) -> None:
    from http.client import HTTPException
    from urllib.request import urlopen

    from rich import progress
    from rich.console import Console

    log.info("Downloading %s", url)
    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
    bar = progress.Progress(
        *columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    )
    try:
        with urlopen(url, timeout=_TIMEOUT_SECONDS) as response, file.open("wb") as out, bar:
            task = bar.add_task(url, total=response.length)
            while chunk := response.read(1 << 16):
                bar.advance(task, out.write(chunk))
                if out.tell() > _MAX_BYTES:
                    raise OSError("it is far too large")
    except (HTTPException, ValueError) as error:
        raise OSError(repr(error)) from error
