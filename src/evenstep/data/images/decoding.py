"""From an image file, however it was saved, to upright 8-bit pixels."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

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
    """Damage that shows while it is decoded becomes a `UsageError`."""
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
    """A large JPEG is decoded at a smaller scale, which is much faster."""
    image.draft(None, (least_side, least_side))
    image = pillow("ImageOps").exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        white = pillow().new("RGBA", image.size, "white")
        image = pillow().alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB" if channels == 3 else "L")


def _to_8_bits(image: Image) -> Image:
    """Pillow's own conversion would clip all above 255 to white."""
    values, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values are not between 0 and {white}")
    converted: Image = pillow().fromarray((values * (255 / white)).round().astype(np.uint8))
    return converted


@cache
def _formats() -> list[str]:
    """Pillow goes by content, and would hand PostScript named x.jpg to Ghostscript."""
    known = pillow().registered_extensions()
    return [known[extension] for extension in EXTENSIONS if extension in known]
