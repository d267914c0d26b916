"""Small stand-ins for the public data sets, in their file formats."""

import gzip
import struct

import numpy as np

TEXT = "the quick brown fox jumps over the lazy dog\n" * 40


def write_fashion(folder, train=40, test=10):
    """Each class lights one row of the image."""
    folder.mkdir(parents=True, exist_ok=True)
    for prefix, size in (("train", train), ("t10k", test)):
        labels = (np.arange(size) % 10).astype(np.uint8)
        images = np.zeros((size, 28, 28), np.uint8)
        images[np.arange(size), labels] = 255
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            (folder / f"{prefix}-{name}-ubyte.gz").write_bytes(
                gzip.compress(header + array.tobytes())
            )
    return folder
