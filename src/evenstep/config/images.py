"""`data=images`."""

from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, Field

from evenstep.config.fields import Int, Several, Unhashed
from evenstep.config.files import FileData, Source

Augmentation = Literal["crop", "flip", "vertical_flip", "rotate", "jitter"]


def _check_channels(channels: int) -> int:
    if channels not in (1, 3):
        raise ValueError("write 3 for colour or 1 for grey")
    return channels


def _in_order_of_use(chosen: tuple[Augmentation, ...]) -> tuple[Augmentation, ...]:
    return tuple(name for name in get_args(Augmentation) if name in chosen)


class Images(FileData):
    path: Annotated[Source, Unhashed]
    """A folder with a subfolder for each class, or with such folders named train, val and test.
    The run id follows the content, not the place."""
    size: Annotated[Int, Field(ge=1, le=8192)] = 64
    """The side of the square that each image is scaled and cropped to, in pixels."""
    channels: Annotated[Int, AfterValidator(_check_channels)] = 3
    """3 for colour, 1 for grey."""
    augment: Annotated[Several[Augmentation], AfterValidator(_in_order_of_use)] = ()
    """Random changes to the training images: any of `crop`, `flip`, `vertical_flip`, `rotate` and
    `jitter`."""
