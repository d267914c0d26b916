"""The place among the ranks that torchrun or srun has given this process."""

import os
import re
import zlib

from evenstep.config.settings import Settings
from evenstep.errors import UsageError
from evenstep.processes import LOOPBACK, Seat, talk_over_loopback

_PORTS = range(20_000, 32_000)
"""Below those that Linux hands out by itself."""


def given_seat() -> Seat | None:
    return _torchrun_seat() or _srun_seat()


def settle_hardware(settings: Settings, seat: Seat | None) -> Settings:
    """Fill in `hardware.nodes` and `hardware.devices` with what will really run."""
    hardware = settings.hardware
    actual = {"nodes": 1, "devices": hardware.devices or 1}
    if seat:
        actual = {"nodes": seat.size // seat.local_size, "devices": seat.local_size}
    for key, count in actual.items():
        if (asked := getattr(hardware, key)) not in (None, count):
            starter = "torchrun" if _torchrun_seat() else "srun"
            fix = (
                f"{starter} started {count}. Leave the setting out, or make the two agree"
                if seat
                else f"use hardware=slurm_gpu, or torchrun --nnodes={asked} on each node"
            )
            raise UsageError(f"hardware.{key}={asked}: {fix}.")
    return settings.model_copy(update={"hardware": hardware.model_copy(update=actual)})


def first_host(node_list: str) -> str:
    """Of a list such as `gpu[03-07,11],cpu1`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def _torchrun_seat() -> Seat | None:
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR")
    if not all(name in os.environ for name in names):
        return None
    rank, size, local_rank = (int(os.environ[name]) for name in names[:3])
    return Seat(rank, size, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", size)))


def _srun_seat() -> Seat | None:
    env = os.environ
    size = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    # In an interactive shell, the step's other tasks are not running this command.
    if size == 1 or "SLURM_PTY_PORT" in env:
        return None
    nodes, host = int(env["SLURM_STEP_NUM_NODES"]), first_host(env["SLURM_STEP_NODELIST"])
    if size % nodes:
        raise UsageError(f"srun started {size} tasks on {nodes} nodes. Use --ntasks-per-node.")
    if nodes == 1:
        host = LOOPBACK
        talk_over_loopback()
    step = [env.get(name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")]
    port = _PORTS[zlib.crc32(repr(step).encode()) % len(_PORTS)]
    rank, local_rank = int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"])
    return Seat(rank, size, local_rank, size // nodes, f"tcp://{host}:{port}")
