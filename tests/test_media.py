"""What `Image`, `Text` and `Histogram` make of their input."""

import io
import math

import numpy as np
import PIL.Image
import pytest
import torch
from matplotlib.figure import Figure

from evenstep import Histogram, Image, Text

HWC = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
CHW = torch.from_numpy(HWC).permute(2, 0, 1)


def pixels(*arguments, **options):
    return np.array(PIL.Image.open(io.BytesIO(Image(*arguments, **options).png())))


@pytest.mark.parametrize(
    "given",
    [
        HWC,
        HWC / 255,
        HWC[None],
        CHW,
        CHW[None] / 255,
        (CHW / 127.5 - 1).requires_grad_(),
        (CHW / 255).half(),
        [CHW],
        PIL.Image.fromarray(HWC),
        Image(HWC).png(),
    ],
    ids=lambda given: type(given).__name__,
)
def test_each_form_of_an_image_gives_its_pixels(given):
    assert np.array_equal(pixels(given), HWC)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (torch.tensor([0.25, 0.5], dtype=torch.bfloat16), [64, 128]),
        (torch.tensor([-0.02, 0.5, 1.03]), [0, 128, 255]),
        (torch.tensor([-1.05, 0, 0.5]), [0, 128, 191]),
        (torch.tensor([0, 4, 16]), [0, 64, 255]),
        (torch.tensor([True, False]), [255, 0]),
        (torch.tensor([math.nan, math.inf, -math.inf, 0.5]), [0, 255, 0, 128]),
        (torch.tensor([7.0, 7.0]), [7, 7]),
    ],
)
def test_the_range_of_values(row, expected):
    assert pixels(row[None]).tolist() == [expected]


def test_a_given_range_and_a_palette():
    assert pixels([[0.0, 0.5]], value_range=(-1, 1)).tolist() == [[128, 191]]
    indexed = PIL.Image.fromarray(HWC).quantize()
    assert np.array_equal(pixels(indexed), np.array(indexed.convert("RGB")))


@pytest.mark.parametrize("shape", [(5, 6, 7), (5, 1, 6, 7), (5, 6, 7, 1)])
def test_a_batch_is_a_grid_row_by_row(shape):
    batch = torch.arange(5, dtype=torch.uint8).repeat_interleave(42).reshape(shape)
    grid = pixels(batch)
    assert grid.shape == (2 * 6 + 2, 3 * 7 + 4)
    assert grid[::8, ::9].tolist() == [[0, 1, 2], [3, 4, 255]]


def test_a_figure_and_a_tensor_are_shown_as_they_were():
    figure, tensor = Figure((2, 1), facecolor="red"), CHW.clone()
    figure.subplots()
    images = Image(figure), Image(tensor)
    figure.set_facecolor("blue")
    tensor.zero_()
    assert images[0].picture.getpixel((0, 0))[:3] == (255, 0, 0)
    assert np.array_equal(images[1].picture, HWC)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Image(torch.zeros(784)), r"shape \[784\]. It takes HW"),
        (lambda: Image(torch.zeros(2, 5, 8, 8)), "1, 3 or 4 channels"),
        (lambda: Image(torch.zeros(0, 3, 8, 8)), r"shape \[0, 3, 8, 8\]"),
        (lambda: Image([CHW, HWC]), "one shape"),
        (lambda: Image("cat.png"), "not a str"),
        (lambda: Image(HWC, value_range=(1, 1)), "value_range"),
        (lambda: Histogram(torch.ones(2, dtype=torch.cfloat)), "real numbers"),
        (lambda: Histogram([1], bins=513), "1 to 512"),
        (lambda: Text(["a"]), "given a list"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_a_histogram_is_numpys_without_what_is_not_finite():
    values = np.random.default_rng(0).normal(size=1000)
    counts, edges = np.histogram(values, 64)
    made = Histogram([torch.tensor(values).reshape(10, 100), torch.tensor([math.nan, math.inf])])
    assert (made.counts, made.edges) == (counts.tolist(), pytest.approx(edges))
    assert made.caption == "2 of 1,002 values are not finite"


@pytest.mark.parametrize(
    ("values", "count"),
    [
        ([], 0),
        ([math.nan], 0),
        (torch.ones(3), 3),
        (1e30, 1),
        ([1, 1 + 2**-52], 2),
        ([-1e308, 1e308], 2),
        (torch.tensor([0.1, 0.7]), 2),
        (torch.eye(2).to_sparse(), 4),
    ],
)
def test_a_histogram_of_awkward_values(values, count):
    made = Histogram(values)
    assert sum(made.counts) == count
    assert len(made.edges) == len(made.counts) + 1
    assert np.isfinite(made.edges).all()
    assert sorted(set(made.edges)) == made.edges
