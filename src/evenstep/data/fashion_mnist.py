"""Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research."""

import math
import struct
from pathlib import Path

import numpy as np
import torch

from evenstep.config.problem import FashionMNIST
from evenstep.data.arrays import Arrays
from evenstep.data.download import PublicFiles
from evenstep.data.holdout import training_share
from evenstep.errors import UsageError

_TRAIN = ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz")
_TEST = ("t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz")

FILES = PublicFiles(
    url="https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
    checksums={
        _TRAIN[0]: "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
        _TRAIN[1]: "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
        _TEST[0]: "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        _TEST[1]: "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    },
    system_folder=Path("/usr/share/datasets/fashion-mnist"),
)


def load(settings: FashionMNIST) -> dict[str, Arrays]:
    contents = FILES.read(settings)

    def read(names: tuple[str, str]) -> tuple[torch.Tensor, torch.Tensor]:
        images = _read_idx(names[0], contents.pop(names[0]), dimensions=3)
        labels = _read_idx(names[1], contents.pop(names[1]), dimensions=1)
        if len(images) != len(labels):
            raise UsageError(
                f"data.path={settings.path}: {names[0]} has {len(images):,} images for "
                f"{len(labels):,} labels. Replace both files."
            )
        return images.unsqueeze(1), labels.long()

    images, labels = read(_TRAIN)
    size = training_share(settings.holdout, len(images))
    parts = {
        "train": (images[:size], labels[:size]),
        "val": (images[size:], labels[size:]),
        "test": read(_TEST),
    }
    return {split: Arrays(*part, num_classes=10, divisor=255) for split, part in parts.items()}


def _read_idx(name: str, content: bytearray, dimensions: int) -> torch.Tensor:
    header = 4 + 4 * dimensions
    if content[:4] == bytes([0, 0, 8, dimensions]) and len(content) >= header:
        shape = struct.unpack(f">{dimensions}I", content[4:header])
        if len(content) == header + math.prod(shape):
            values = np.frombuffer(content, np.uint8, offset=header)
            return torch.from_numpy(values.reshape(shape))
    raise UsageError(f"data.path: {name} is not a whole IDX file. Replace it.")
