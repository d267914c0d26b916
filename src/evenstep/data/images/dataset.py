"""Decodes, crops and augments image files, as a data set."""

from __future__ import annotations

import hashlib
import json
import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from evenstep.config.data import Augmentation
from evenstep.data.digests import Digested, of_texts, paired
from evenstep.errors import UsageError, needs

if TYPE_CHECKING:
    from PIL.Image import Image


EXTENSIONS = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp"),
    *(".tif", ".tiff", ".pbm", ".pgm", ".ppm"),
)


def is_image(file: Path) -> bool:
    return file.suffix.strip().lower() in EXTENSIONS


@cache
def pillow(module: str = "Image") -> Any:
    return needs(f"PIL.{module}", "files", "data=images")


@contextmanager
def open_image(file: str | Path) -> Iterator[Image]:
    """Opens an image. Damage that shows while it is decoded becomes a `UsageError`."""
    formats = _formats()
    try:
        with pillow().open(file, formats=formats) as image:
            yield image
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        is_unknown = isinstance(error, pillow().UnidentifiedImageError)
        cause = "it is no image" if is_unknown else getattr(error, "strerror", None) or str(error)
        raise UsageError(
            f"{file} cannot be read: {cause.rstrip('.')}. Replace or remove it."
        ) from None


def decode(image: Image, channels: int, least_side: int) -> Image:
    """Returns upright 8-bit pixels. A large JPEG is decoded at a smaller scale, which is faster."""
    image.draft(None, (least_side, least_side))
    image = pillow("ImageOps").exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        white = pillow().new("RGBA", image.size, "white")
        image = pillow().alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB" if channels == 3 else "L")


def _to_8_bits(image: Image) -> Image:
    """Scales deeper pixels to 8 bits. Pillow's own conversion would clip all above 255 to white."""
    values, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values are not between 0 and {white}")
    converted: Image = pillow().fromarray((values * (255 / white)).round().astype(np.uint8))
    return converted


@cache
def _formats() -> list[str]:
    """Lists the allowed formats. Pillow would hand PostScript named x.jpg to Ghostscript."""
    known = pillow().registered_extensions()
    return [known[extension] for extension in EXTENSIONS if extension in known]


Box = tuple[float, float, float, float]

_LEAST_AREA = 0.35
_MOST_STRETCH = 4 / 3
_MOST_DEGREES = 15
_MOST_JITTER = 0.3


def to_square(image: Image, size: int, augment: Sequence[Augmentation]) -> Image:
    """Crops and augments an image. All draws are from `random`, which is seeded for each sample."""
    box = _random_box(*image.size) if "crop" in augment else _central_box(*image.size)
    image = image.resize((size, size), pillow().Resampling.BILINEAR, box)
    for name, change in _CHANGES.items():
        if name in augment:
            image = change(image)
    return image


def _central_box(width: int, height: int) -> Box:
    side = min(width, height)
    return (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2


def _random_box(width: int, height: int) -> Box:
    side = min(width, height) * math.sqrt(random.uniform(_LEAST_AREA, 1))
    stretch = math.sqrt(_MOST_STRETCH ** random.uniform(-1, 1))
    across, down = min(side * stretch, width), min(side / stretch, height)
    left, top = random.uniform(0, width - across), random.uniform(0, height - down)
    return left, top, min(left + across, width), min(top + down, height)


def _flip(image: Image) -> Image:
    return image.transpose(pillow().Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image


def _vertical_flip(image: Image) -> Image:
    return image.transpose(pillow().Transpose.FLIP_TOP_BOTTOM) if random.random() < 0.5 else image


def _rotate(image: Image) -> Image:
    return image.rotate(random.uniform(-1, 1) * _MOST_DEGREES, pillow().Resampling.BILINEAR)


def _jitter(image: Image) -> Image:
    enhancers = pillow("ImageEnhance")
    for enhancer in (enhancers.Brightness, enhancers.Contrast, enhancers.Color):
        image = enhancer(image).enhance(1 + random.uniform(-1, 1) * _MOST_JITTER)
    return image


_CHANGES: dict[Augmentation, Callable[[Image], Image]] = {
    "flip": _flip,
    "vertical_flip": _vertical_flip,
    "rotate": _rotate,
    "jitter": _jitter,
}


class Sample(NamedTuple):
    """One image file and its class."""

    file: str
    label: int = 0
    identity: str = ""
    """A digest of the class's name and the file's content."""


@dataclass
class ImageFiles:
    """A data set of images: float32 from −1 to 1 as `[channels, size, size]`, and a label."""

    samples: Sequence[Sample] = field(repr=False)
    size: int
    channels: int
    num_classes: int
    augment: Sequence[Augmentation] = ()
    is_holdout: bool = False
    """Whether these were taken out of the training folder."""

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        sample = self.samples[index]
        with open_image(sample.file) as opened:
            # Twice the size leaves enough pixels for the smallest random crop.
            image = decode(opened, self.channels, least_side=2 * self.size)
        pixels = np.atleast_3d(np.array(to_square(image, self.size, self.augment), np.float32))
        return torch.from_numpy(pixels / 127.5 - 1).permute(2, 0, 1).contiguous(), sample.label

    def digested(self) -> Digested:
        parts = [sample.identity.rpartition("/") for sample in self.samples]
        contents = np.array([int(digest[:16], 16) for _, _, digest in parts], np.uint64)
        return Digested("images", paired(contents, of_texts(name for name, _, _ in parts)))

    @cached_property
    def fingerprint(self) -> str:
        content = [(sample.label, sample.identity) for sample in self.samples]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()
