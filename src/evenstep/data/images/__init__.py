"""`data=images`: a folder of images for each class."""

from collections import Counter
from collections.abc import Collection

import numpy as np

from evenstep.config.images import Images
from evenstep.data.codec import Loaded, Wishes
from evenstep.data.holdout import split_indices
from evenstep.data.images.codec import Codec
from evenstep.data.images.dataset import ImageFiles, Sample
from evenstep.data.images.decoding import pillow
from evenstep.data.images.folders import ClassFolders, find_splits
from evenstep.data.images.inspection import inspect_files
from evenstep.errors import UsageError, choices, listing

__all__ = ["Codec", "load"]


def load(settings: Images, wishes: Wishes, codec: Codec | None = None) -> Loaded:
    if wishes.task not in ("classification", "custom"):
        raise UsageError(
            f"data=images gives each image a class, which does not suit task={wishes.task}. "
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
