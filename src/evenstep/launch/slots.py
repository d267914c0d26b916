"""This machine's cores and GPUs, lent to jobs."""

import os
from dataclasses import dataclass
from fractions import Fraction

from evenstep.config.hardware import Hardware
from evenstep.errors import UsageError
from evenstep.processes import usable_cores


@dataclass(frozen=True)
class Slot:
    cores: list[int]
    gpus: list[str]
    threads: int
    """For each of the job's ranks."""
    is_pinned: bool
    gpu_share: Fraction

    def enter(self) -> None:
        """In the job's process, before it computes."""
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus)
        if self.is_pinned and self.cores and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, self.cores)


def visible_gpus() -> list[str]:
    import torch

    count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (
        [name.strip() for name in listed.split(",")][:count]
        if listed
        else list(map(str, range(count)))
    )


class Slots:
    def __init__(self, sweep_size: int) -> None:
        """Threads follow the size of the whole sweep and not what is left of it. So a resumed job
        gets as many as before, which exact resume needs."""
        self._sweep_size = sweep_size
        self._cores, self._gpus = usable_cores(), visible_gpus()
        self._free_cores = list(self._cores)
        self._gpu_loads = dict.fromkeys(self._gpus, Fraction())
        self._lent = 0

    def check(self, hardware: Hardware) -> None:
        gpus, devices = len(self._gpus), hardware.devices or 1
        if self._gpus_for(hardware) > gpus:
            raise UsageError(
                f"hardware={hardware.name} hardware.devices={devices} needs more GPUs than the "
                f"{gpus} that torch sees here. Use fewer, hardware=cpu or hardware=slurm_gpu."
            )

    def take(self, hardware: Hardware) -> Slot | None:
        gpus, devices = self._gpus_for(hardware), hardware.devices or 1
        fitting = len(self._cores) // devices
        if gpus:
            fitting = len(self._gpus) // gpus * hardware.jobs_per_gpu
        together = max(1, min(fitting, self._sweep_size, hardware.jobs_at_once or fitting))
        share = len(self._cores) // together
        threads = (
            hardware.threads or _asked_threads() or max(1, share // devices - hardware.workers)
        )
        # A GPU never waits for cores: if they are too few, GPU jobs share them all.
        cores = share if gpus else min(len(self._cores), devices * (threads + hardware.workers))
        is_full = hardware.jobs_at_once is not None and self._lent >= hardware.jobs_at_once
        gpu_share, loads = Fraction(1, hardware.jobs_per_gpu), self._gpu_loads
        free_gpus = sorted(
            (gpu for gpu in loads if loads[gpu] + gpu_share <= 1), key=loads.__getitem__
        )
        if is_full or gpus > len(free_gpus) or cores > len(self._free_cores):
            return None
        # Pinned, small sweeps that run side by side would all crowd onto the first cores.
        is_pinned = 2 * together * cores > len(self._cores) or hardware.pin != "none"
        slot = Slot(self._free_cores[:cores], free_gpus[:gpus], threads, is_pinned, gpu_share)
        del self._free_cores[:cores]
        for gpu in slot.gpus:
            loads[gpu] += gpu_share
        self._lent += 1
        return slot

    def give_back(self, slot: Slot) -> None:
        self._free_cores = sorted(self._free_cores + slot.cores)
        for gpu in slot.gpus:
            self._gpu_loads[gpu] -= slot.gpu_share
        self._lent -= 1

    def _gpus_for(self, hardware: Hardware) -> int:
        wants_gpus = hardware.device == "gpu" or (hardware.device == "auto" and self._gpus)
        return (hardware.devices or 1) if wants_gpus else 0


def _asked_threads() -> int | None:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() else None
