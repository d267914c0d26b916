"""Cropping and augmentation. All draws are from `random`, which is seeded for each sample."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from evenstep.config.images import Augmentation
from evenstep.data.images.decoding import pillow

if TYPE_CHECKING:
    from PIL.Image import Image

Box = tuple[float, float, float, float]

_LEAST_AREA = 0.35
_MOST_STRETCH = 4 / 3
_MOST_DEGREES = 15
_MOST_JITTER = 0.3


def to_square(image: Image, size: int, augment: Sequence[Augmentation]) -> Image:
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
