"""Finds the image files of each split and class, and checks each one once."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from evenstep.cache import cache_folder
from evenstep.config.data import HUB, Images, setting_of
from evenstep.data.images.dataset import EXTENSIONS, decode, is_image, open_image
from evenstep.data.sources import in_natural_order, is_litter
from evenstep.errors import UsageError, closest, listing
from evenstep.runs.files import sha256, write_text

log = logging.getLogger(__name__)


_SPLIT_NAMED = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class ClassFolders:
    """One split's folder, with the image files of each class."""

    path: Path
    classes: dict[str, list[Path]]
    """The images of each class. Classes and images are in natural order."""


def find_splits(settings: Images, notes: list[str]) -> dict[str, ClassFolders]:
    given = {split: _folder(split, source) for split, source in settings.sources.items()}
    root = given.pop("train")
    inside = _split_folders(root, notes) or {"train": root}
    for split in given:
        if split in inside and not given[split].samefile(inside[split]):
            notes.append(f"{inside[split]} is not read, since {setting_of(split)} is set.")
    for key in ("holdout", "split_seed"):
        if "val" in inside and getattr(settings, key) != settings.defaults()[key]:
            raise UsageError(
                f"data.{key} is set, but nothing is held out, since there is {inside['val']}. "
                f"Leave it out, or set data.path={inside['train']}."
            )
    return {split: _class_folders(path, notes) for split, path in (inside | given).items()}


def files_under(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yields the files at any depth, through links and without hidden or system files."""
    if (real := folder.resolve()) in ancestors:
        raise UsageError(f"{folder} is a link to a folder that it lies in. Remove it.")
    subfolders, files = _entries(folder)
    yield from files
    for subfolder in subfolders:
        yield from files_under(subfolder, ancestors | {real})


def _folder(split: str, source: str) -> Path:
    path = Path(source)
    if source.startswith(HUB):
        problem = "images are read from folders only. Save them in a folder for each class."
    elif os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises where access is denied)
        return path
    elif os.path.isfile(path):  # noqa: PTH113
        problem = "this is a file. Name a folder that has a subfolder of images for each class."
    else:
        beside = next(os.walk(path.parent), ("", [], []))[1]
        near = closest(path.name, beside)
        hint = f"Did you mean {near}?" if near else "Name one that has a subfolder for each class."
        problem = f"there is no such folder. {hint}"
    raise UsageError(f"{setting_of(split)}={source}: {problem}")


def _split_folders(root: Path, notes: list[str]) -> dict[str, Path]:
    """Returns each split's subfolder, or none if they are classes, even one called train."""
    subfolders, files = _entries(root)
    named = {folder: split for folder in subfolders if (split := _split_of(folder))}
    has_classes = any(not any(map(is_image, _entries(folder)[1])) for folder in named)
    if not named or not (has_classes or len(named) == len(subfolders)):
        return {}
    splits: dict[str, Path] = {}
    for folder, split in named.items():
        if splits.setdefault(split, folder) != folder:
            raise UsageError(f"{root} has both {splits[split].name} and {folder.name}. Keep one.")
    if "train" not in splits:
        raise UsageError(
            f"{root} has {listing(folder.name for folder in named)}, but no folder train. "
            "Name each split's folder with data.path, data.val_path and data.test_path."
        )
    others = [file for folder in subfolders if folder not in named for file in files_under(folder)]
    fix = f"Move them, or name each split's folder, as in data.path={splits['train']}."
    _refuse_strays(root, files + others, fix)
    _note_unread(root, files + others, notes)
    return splits


def _split_of(folder: Path) -> str | None:
    return _SPLIT_NAMED.get(folder.name.strip().lower())


def _class_folders(path: Path, notes: list[str]) -> ClassFolders:
    subfolders, loose = _entries(path)
    _refuse_strays(path, loose, "Move each into a subfolder that is named after its class.")
    if not subfolders:
        raise UsageError(f"{path} has no subfolders. It needs one of images for each class.")
    contents = {folder: list(files_under(folder)) for folder in subfolders}
    classes = {folder.name: _images_of_class(folder, files) for folder, files in contents.items()}
    _note_unread(path, loose + [file for files in contents.values() for file in files], notes)
    # Harmless, unless the folders meant as classes lie one level further down.
    if nested := [f.name for f in subfolders if all(i.parent != f for i in classes[f.name])]:
        notes.append(
            f"In {path.name}, each of these is one class, with all its subfolders: "
            f"{listing(nested, 5)}."
        )
    return ClassFolders(path, classes)


def _images_of_class(folder: Path, files: list[Path]) -> list[Path]:
    if images := list(filter(is_image, files)):
        return images
    found = f", only {listing((file.name for file in files), 3)}" if files else ""
    raise UsageError(
        f"The class folder {folder} has no images{found}. "
        f"Remove it, or add files of {listing(EXTENSIONS)}."
    )


def _refuse_strays(folder: Path, files: list[Path], fix: str) -> None:
    if strays := [file.relative_to(folder) for file in files if is_image(file)]:
        raise UsageError(f"{folder} has images outside any class: {listing(strays, 5)}. {fix}")


def _note_unread(folder: Path, files: list[Path], notes: list[str]) -> None:
    if unread := [file.relative_to(folder) for file in files if not is_image(file)]:
        notes.append(f"In {folder.name}, these are not read: {listing(unread, 5)}.")


def _entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """Returns the subfolders and the files."""
    subfolders: list[Path] = []
    files: list[Path] = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if is_litter(Path(entry.name)):
                    continue
                if not (entry.is_dir() or entry.is_file()):
                    raise UsageError(f"{entry.path} leads to no file or folder. Mend or remove it.")
                (subfolders if entry.is_dir() else files).append(folder / entry.name)
    except OSError as error:
        raise UsageError(f"{error.filename} cannot be read: {error.strerror}.") from None
    return in_natural_order(subfolders), in_natural_order(files)


# Each file is hashed and decoded once, and then known by its size and times.


_THREADS = 8
_FILES_AT_ONCE = 1000
_COARSEST_CLOCK_SECONDS = 2


class Inspected(NamedTuple):
    """What hashing and decoding an image file has found."""

    stamp: str | None
    digest: str
    has_frames: bool


def inspect_files(folder: Path, files: Collection[Path]) -> dict[Path, Inspected]:
    name = hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]
    memo = cache_folder() / "images" / f"{name}.json"
    known = _recall(memo)
    found = {
        file: old
        for file in files
        if (old := known.get(str(file))) and old.stamp and old.stamp == _stamp(file)
    }
    new = [file for file in files if file not in found]
    if len(new) > _FILES_AT_ONCE:
        log.info("Checking %s new images in %s.", f"{len(new):,}", folder)
    broken: dict[Path, UsageError] = {}
    for file, outcome in _inspect_all(new):
        if isinstance(outcome, UsageError):
            broken[file] = outcome
        else:
            found[file] = outcome
    if new:
        _remember(memo, found)
    if broken:
        first, *others = broken
        more = listing((file.relative_to(folder) for file in others), 10)
        raise UsageError(f"{broken[first]} Also unreadable: {more}." if more else broken[first])
    return found


def _inspect_all(files: list[Path]) -> Iterator[tuple[Path, Inspected | UsageError]]:
    with ThreadPoolExecutor(_THREADS) as threads:
        for start in range(0, len(files), _FILES_AT_ONCE):
            some = files[start : start + _FILES_AT_ONCE]
            yield from zip(some, threads.map(_inspect, some), strict=True)


def _inspect(file: Path) -> Inspected | UsageError:
    stamp = _stamp(file)  # Before reading, so that a change meanwhile shows at the next start.
    try:
        with open_image(file) as image:
            decode(image, channels=3, least_side=1)
            # The further frames of a camera's JPEG are only previews.
            has_frames = image.format != "MPO" and getattr(image, "is_animated", False)
            return Inspected(stamp, sha256(file), has_frames)
    except UsageError as error:
        return error


def _stamp(file: Path) -> str | None:
    """Returns a file's size and times, or None if it is so new that a change might not show."""
    with suppress(OSError):
        stat = file.stat()
        if abs(time.time() - stat.st_mtime) > _COARSEST_CLOCK_SECONDS:
            return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    return None


def _recall(memo: Path) -> dict[str, Inspected]:
    try:
        return {file: Inspected(*fields) for file, *fields in json.loads(memo.read_bytes())}
    except (OSError, ValueError, TypeError):
        return {}


def _remember(memo: Path, found: dict[Path, Inspected]) -> None:
    """Replaces the memo whole, so jobs need no lock. Without it, a start is only slower."""
    with suppress(OSError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        write_text(memo, json.dumps([(str(file), *fields) for file, fields in found.items()]))
