"""What a run remembers of its images: the classes and the shape."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from evenstep.data.codec import Inputs, Targets
from evenstep.data.images.dataset import ImageFiles, Sample
from evenstep.data.images.decoding import EXTENSIONS, is_image
from evenstep.data.images.folders import files_under
from evenstep.data.sources import find_files
from evenstep.errors import UsageError, listing
from evenstep.runs.files import write_text

_FILE = "images.json"
_FORMAT = 1


@dataclass(frozen=True)
class Codec:
    labels: tuple[str, ...]
    size: int
    channels: int

    @property
    def targets(self) -> Targets:
        return Targets(names=("class",), labels=self.labels)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        write_text(folder / _FILE, json.dumps({"format": _FORMAT, **asdict(self)}, indent=2))

    @classmethod
    def load(cls, folder: Path) -> Self:
        file = folder / _FILE
        try:
            saved = json.loads(file.read_bytes())
            if saved["format"] != _FORMAT:
                raise UsageError(
                    f"{file} has format {saved['format']}, and this Evenstep reads format "
                    f"{_FORMAT}. Use the version that wrote it."
                )
            return cls(tuple(saved["labels"]), int(saved["size"]), int(saved["channels"]))
        except (OSError, ValueError, KeyError, TypeError):
            raise UsageError(f"{file} is missing or damaged. Restore it, or train again.") from None

    def read(self, source: str) -> Inputs:
        """One image, a glob, or all the images under a folder."""
        path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises on ~unknown)
        files = list(files_under(path)) if path.is_dir() else find_files("INPUT", str(path), ())[0]
        # A file that is named outright is tried whatever its extension.
        images = [str(file) for file in files if is_image(file) or file == path]
        if not images:
            raise UsageError(f"{source} holds no file of {listing(EXTENSIONS)}.")
        unread = [file for file in files if not is_image(file) and file != path]
        notes = (f"These are not read: {listing(unread, 5)}.",) if unread else ()
        samples = [Sample(image) for image in images]
        dataset = ImageFiles(samples, self.size, self.channels, len(self.labels))
        return Inputs(dataset, {"file": images}, notes)
