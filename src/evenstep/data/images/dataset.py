"""Image files as a data set."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from evenstep.config.images import Augmentation
from evenstep.data.digests import Digested, of_texts, paired
from evenstep.data.images.decoding import decode, open_image
from evenstep.data.images.transforms import to_square


class Sample(NamedTuple):
    file: str
    label: int = 0
    identity: str = ""
    """Follows the class's name and the file's content."""


@dataclass
class ImageFiles:
    """Of pairs: float32 pixels from −1 to 1 as `[channels, size, size]`, and a label."""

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
