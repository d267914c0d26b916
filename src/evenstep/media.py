"""`Image`, `Text` and `Histogram`: what a run can log besides numbers.

Each takes a copy when it is made, so it shows its input as that was then.
"""

import io
import math
from typing import Any

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray

_CHANNELS = (1, 3, 4)
_OVERSHOOT = 0.1
"""How far a model's output may leave [0, 1] or [-1, 1], and still count as being in it."""
_GAP = 2
_MOST_BINS = 512
"""W&B takes no more."""


class Image:
    """A picture, or a batch of them as a grid.

    `data` is a tensor or an array as HW, CHW or HWC, a batch or a list of those, a PIL image, a
    matplotlib figure, or the bytes of an image file. `value_range` is what black and white are. By
    default it is (0, 255) for `uint8`, and otherwise the first of (0, 1), (-1, 1) and the data's
    own range that holds the data.
    """

    def __init__(
        self, data: Any, caption: str = "", *, value_range: tuple[float, float] | None = None
    ) -> None:
        if value_range and not value_range[0] < value_range[1]:
            raise ValueError(f"value_range={value_range}: give black's value, then a higher one.")
        if hasattr(data, "savefig"):
            data.savefig(file := io.BytesIO(), format="png", bbox_inches="tight")
            data = file.getvalue()
        if isinstance(data, bytes):
            data = PIL.Image.open(io.BytesIO(data))
        batch = _as_batch(_as_array(data, "Image"))
        grid = _grid(_as_bytes(batch, value_range))
        self.picture = PIL.Image.fromarray(grid[..., 0] if grid.shape[-1] == 1 else grid)
        self.caption = _encodable(str(caption))

    def _repr_png_(self) -> bytes:
        return self.png()

    def png(self) -> bytes:
        """Returns the picture as a PNG file."""
        self.picture.save(file := io.BytesIO(), format="png")
        return file.getvalue()


class Text:
    """Plain text, which is shown as it is written."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"Text takes a str, and was given a {type(text).__name__}.")
        self.text = _encodable(text)


class Histogram:
    """The distribution of the values in a tensor, an array or a list, in bins of equal width.

    Values that are not finite are in no bin, and are counted in the caption.
    """

    def __init__(self, values: Any, bins: int = 64) -> None:
        if not 1 <= bins <= _MOST_BINS:
            raise ValueError(f"bins={bins}: a Histogram has 1 to {_MOST_BINS} bins.")
        given = _as_array(values, "Histogram")
        finite = given[np.isfinite(given)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
        if low == high:
            margin = max(0.5, abs(low) / 1000)
            edges = np.array([low - margin, high + margin])
        else:
            # Unlike NumPy's own, these edges exist for ranges that are a few floats wide.
            shares = np.linspace(0, 1, bins + 1)
            edges = np.unique((low * (1 - shares) + high * shares).clip(low, high))
        self.edges: list[float] = edges.tolist()
        self.counts: list[int] = np.histogram(finite, edges)[0].tolist()
        left_out = given.size - finite.size
        self.caption = f"{left_out:,} of {given.size:,} values are not finite" * bool(left_out)


Media = Image | Text | Histogram


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _as_array(data: Any, taker: str) -> NDArray[Any]:
    """Returns real numbers from any device as an array: `uint8`, or else floats."""
    if isinstance(data, PIL.Image.Image) and data.mode not in ("L", "I", "I;16", "F"):
        data = data.convert("RGBA" if data.has_transparency_data else "RGB")
    elif isinstance(data, torch.Tensor):
        data = data.detach().to_dense().cpu()
        is_narrow = data.is_floating_point() and data.itemsize < 4  # NumPy has no bfloat16.
        data = (data.float() if is_narrow else data).numpy(force=True)
    elif isinstance(data, list | tuple) and data and not np.isscalar(data[0]):
        parts = [_as_array(part, taker) for part in data]
        if taker == "Histogram":
            parts = [np.concatenate([part.ravel() for part in parts])]
        if len(shapes := {part.shape for part in parts}) > 1:
            raise ValueError(f"{taker} takes a list of one shape, and was given {sorted(shapes)}.")
        data = parts
    array = np.asarray(data)
    if array.dtype.kind not in "biuf":
        given = f"{array.dtype} values" if array.ndim else f"a {type(data).__name__}"
        raise TypeError(f"{taker} takes a tensor or an array of real numbers, not {given}.")
    return array if array.dtype in (np.uint8, np.float32) else array.astype(np.float64)


def _as_batch(array: NDArray[Any]) -> NDArray[Any]:
    """Returns images as NHWC."""
    shape = array.shape
    if array.size and array.ndim in (3, 4) and shape[-3] in _CHANNELS:
        return np.moveaxis(array.reshape(-1, *shape[-3:]), 1, -1)
    if array.size and array.ndim in (3, 4) and shape[-1] in _CHANNELS:
        return array.reshape(-1, *shape[-3:])
    if array.size and array.ndim in (2, 3):
        return array.reshape(-1, *shape[-2:], 1)
    raise ValueError(
        f"Image was given the shape {list(shape)}. It takes HW, CHW or HWC with 1, 3 or 4 "
        "channels, or a batch of those."
    )


def _as_bytes(array: NDArray[Any], value_range: tuple[float, float] | None) -> NDArray[np.uint8]:
    if array.dtype == np.uint8 and not value_range:
        return array
    black, white = value_range or _range_of(array[np.isfinite(array)])
    shares = np.nan_to_num((array.astype(np.float64) - black) / (white - black)).clip(0, 1)
    return np.asarray((255 * shares).round(), np.uint8)


def _range_of(values: NDArray[Any]) -> tuple[float, float]:
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
    for black in (0, -1):
        if black - _OVERSHOOT <= low and high <= 1 + _OVERSHOOT:
            return black, 1
    return (low, high) if low < high else (min(low, 0), max(high, 255))


def _grid(batch: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Lays images out row by row, in a grid that is about square."""
    count, height, width, channels = batch.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    padding = (0, rows * columns - count), (0, _GAP), (0, _GAP), (0, 0)
    cells = np.pad(batch, padding, constant_values=255)
    cells = cells.reshape(rows, columns, height + _GAP, width + _GAP, channels).swapaxes(1, 2)
    return cells.reshape(rows * (height + _GAP), -1, channels)[:-_GAP, :-_GAP].copy()
