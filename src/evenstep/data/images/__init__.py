"""`data=images`: loads a folder of images for each class."""

import json
import os
from collections import Counter
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np

from evenstep.config.data import Images
from evenstep.data.codec import Inputs, Loaded, LoadOptions, Targets
from evenstep.data.images.dataset import EXTENSIONS, ImageFiles, Sample, is_image, pillow
from evenstep.data.images.folders import ClassFolders, files_under, find_splits, inspect_files
from evenstep.data.sources import find_files
from evenstep.data.splits import split_indices
from evenstep.errors import UsageError, choices, listing
from evenstep.runs.files import write_text

_FILE = "images.json"
_FORMAT = 1


@dataclass(frozen=True)
class Codec:
    """The codec of image data: the classes and the shape."""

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
        """Reads one image, a glob, or all the images under a folder."""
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


__all__ = ["Codec", "load"]


def load(settings: Images, options: LoadOptions, codec: Codec | None = None) -> Loaded:
    """Returns the splits of `data=images`. With a run's `codec`, its classes and shape hold."""
    if options.task not in ("classification", "custom"):
        raise UsageError(
            f"data=images gives each image a class, which does not suit task={options.task}. "
            "Use task=classification, or load the images yourself with data=custom."
        )
    pillow()
    notes: list[str] = []
    folders = find_splits(settings, notes)
    labels = codec.labels if codec else _labels_of(folders["train"])
    for folder in folders.values():
        _check_classes(folder, labels)

    samples = {split: _samples_in(folder, labels, notes) for split, folder in folders.items()}
    if "val" not in samples:
        samples |= _hold_out(samples["train"], settings)
        trained = {labels[sample.label] for sample in samples["train"]}
        if untrained := [name for name in folders["train"].classes if name not in trained]:
            notes.append(f"The holdout leaves no training image of {listing(untrained, 5)}.")

    size, channels = settings.size, settings.channels
    augment = {"train": settings.augment}
    splits = {
        split: ImageFiles(
            chosen, size, channels, len(labels), augment.get(split, ()), split not in folders
        )
        for split, chosen in samples.items()
        if chosen
    }
    summary = f"{channels} × {size} × {size}, {len(labels):,} classes"
    return Loaded(splits, Codec(labels, size, channels), summary, tuple(notes))


def _labels_of(train: ClassFolders) -> tuple[str, ...]:
    if len(train.classes) < 2:
        raise UsageError(
            f"{train.path} holds only one class, {listing(train.classes)}. "
            "Set data.path to the folder that has a subfolder for each class."
        )
    return tuple(train.classes)


def _check_classes(folder: ClassFolders, labels: Collection[str]) -> None:
    for name in folder.classes:
        if name not in labels:
            raise UsageError(
                f"{folder.path / name} is a class that the training data lacks. "
                f"Rename or remove it. {choices(name, labels)}"
            )


def _samples_in(folder: ClassFolders, labels: tuple[str, ...], notes: list[str]) -> list[Sample]:
    label_of = {name: label for label, name in enumerate(labels)}
    files = {file: name for name, files in folder.classes.items() for file in files}
    found = inspect_files(folder.path, files)
    if animated := [file.relative_to(folder.path) for file in files if found[file].has_frames]:
        notes.append(
            f"In {folder.path.name}, only the first frame of these is read: {listing(animated, 5)}."
        )
    return [
        Sample(str(file), label_of[name], f"{name}/{found[file].digest}")
        for file, name in files.items()
    ]


def _hold_out(samples: list[Sample], settings: Images) -> dict[str, list[Sample]]:
    # The classes are interleaved, so that the last samples are the last of each class.
    counts = Counter(sample.label for sample in samples).values()
    place_in_class = np.concatenate([np.arange(count) / count for count in counts])
    order = place_in_class.argsort(kind="stable")
    parts = split_indices(len(samples), settings.holdout, settings.split_seed)
    return {split: [samples[i] for i in np.sort(order[part])] for split, part in parts.items()}
