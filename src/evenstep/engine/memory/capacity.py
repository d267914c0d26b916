"""How much memory a device has for a run."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from evenstep.config.hardware import Hardware, Slurm
from evenstep.config.size import Size

_ASSUMED_GPU = Size("80", "G")


class Capacity(NamedTuple):
    size: int
    source: str
    """Where the figure comes from, in words."""
    is_gpu: bool


def capacity_of(hardware: Hardware, device: torch.device | None = None) -> Capacity:
    """Of `device`, or without one, of the devices that `hardware` asks for."""
    has_gpu = device.type == "cuda" if device else torch.cuda.device_count() > 0
    is_gpu = hardware.device == "gpu" or (hardware.device == "auto" and has_gpu)
    is_here = device is not None or not isinstance(hardware, Slurm)
    known = []
    if hardware.device_memory:
        known.append((hardware.device_memory.bytes, "hardware.device_memory"))
    if is_gpu and has_gpu and is_here and (device or not known):
        total, jobs = (
            torch.cuda.get_device_properties(device or 0).total_memory,
            hardware.jobs_per_gpu,
        )
        known.append((total // jobs, "this GPU" if jobs == 1 else "its share of this GPU"))
    if not is_gpu and isinstance(hardware, Slurm) and hardware.memory not in (None, "0"):
        known.append(
            (Size.parse(hardware.memory).bytes // (hardware.devices or 1), "hardware.memory")
        )
    if not is_gpu and (device or not known):
        known.append((host_memory() // (hardware.devices or 1), "its share of this machine"))
    assumed = (_ASSUMED_GPU.bytes, "assumed; set hardware.device_memory")
    return Capacity(*min(known, default=assumed), is_gpu)


def host_memory() -> int:
    """All of it and not what is free, so that the same command chooses the same."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with suppress(OSError):
        own = Path("/proc/self/cgroup").read_text("utf-8").splitlines()[-1].rpartition(":")[2]
        for group in (Path(own), *Path(own).parents):
            with suppress(OSError, ValueError):
                limits.append(int(Path(f"/sys/fs/cgroup{group}/memory.max").read_text("utf-8")))
    return min(limits)
