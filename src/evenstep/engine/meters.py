"""What a device has used, and what it could do."""

import re
import resource
import sys

import torch

_PEAK_TERAFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "V100": 125,
    "MI300X": 1307,
}
"""Dense 16-bit matrix products, from the makers' data sheets. The first name that fits counts."""


def peak_flops(name: str) -> float | None:
    # An RTX A1000 is no A100.
    fitting = (peak for kind, peak in _PEAK_TERAFLOPS.items() if re.search(rf"{kind}(?!\d)", name))
    return next((1e12 * peak for peak in fitting), None)


def peak_memory(on_gpu: bool) -> int:
    """Of this rank's tensors on its GPU, or else of its process."""
    if on_gpu:
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
