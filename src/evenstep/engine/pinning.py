"""Binds a rank, and so the data workers that it starts, to cores."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from evenstep.config.hardware import Hardware
from evenstep.errors import UsageError
from evenstep.processes import usable_cores

SYSTEM = Path("/sys")


def pin(
    hardware: Hardware, device: torch.device, rank: int, gather: Callable[[Any], list[Any]]
) -> None:
    if not hasattr(os, "sched_setaffinity"):
        raise UsageError(f"hardware.pin={hardware.pin} works only on Linux. Remove it.")
    # Slurm may have given each rank its cores already. Only those with the same ones divide them.
    seats = gather((socket.gethostname(), usable := usable_cores()))
    place, sharers = seats[:rank].count(seats[rank]), seats.count(seats[rank])
    if hardware.pin == "numa":
        nodes = _numa_nodes(usable)
        cores = nodes.get(_node_of(device)) or list(nodes.values())[place * len(nodes) // sharers]
    else:
        first, last = (len(usable) * edge // sharers for edge in (place, place + 1))
        cores = usable[first : max(last, first + 1)]
        cores = cores[: hardware.threads + hardware.workers] if hardware.threads else cores
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)
    if not hardware.threads:
        torch.set_num_threads(min(torch.get_num_threads(), len(cores)))


def _numa_nodes(usable: list[int]) -> dict[int, list[int]]:
    nodes: dict[int, list[int]] = {}
    for core in usable:
        links = (SYSTEM / f"devices/system/cpu/cpu{core}").glob("node[0-9]*")
        nodes.setdefault(next((int(link.name[4:]) for link in links), 0), []).append(core)
    return nodes


def _node_of(device: torch.device) -> int:
    """-1 if it is not known."""
    if device.type != "cuda":
        return -1
    gpu: Any = torch.cuda.get_device_properties(device)
    address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
    file = SYSTEM / "bus/pci/devices" / address / "numa_node"
    return int(file.read_text("utf-8")) if file.exists() else -1
