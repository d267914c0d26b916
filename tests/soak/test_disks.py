"""A full disk, which is a small tmpfs, and an unwritable folder."""

import ctypes
import itertools
import os
import shutil
import subprocess

import pytest

from tests.support.lab import wait_until
from tests.support.soak import LAYOUTS, assert_recovers, cases, dice

PAGE = 4096


class Disk:
    def __init__(self, path):
        self.path = path

    def set(self, options):
        subprocess.run(["mount", "-o", f"remount,{options}", self.path], check=True)

    def leave_free(self, pages):
        self.set(f"size={shutil.disk_usage(self.path).used + pages * PAGE or 1}")


@pytest.fixture
def disk(lab):
    (path := lab.path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=16m", "soak", path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield Disk(path)
    subprocess.run(["umount", "--lazy", path], check=True)


def assert_names(command, cause):
    assert command.code in (1, 2), command.text
    assert cause in command.err
    assert "Logging error" not in command.text
    assert "None cannot" not in command.err


@cases(
    "layout, number",
    itertools.product(LAYOUTS, range(8)),
    quick=[("single", 0), ("single", 5)],
)
def test_a_full_disk(lab, disk, single, count, layout, number):
    """The room is spread between nothing and what the run needs. Every other one has begun."""
    unbroken = single(LAYOUTS[layout])
    command = f"{LAYOUTS[layout]} checkpoint.background={str(number % 4 == 3).lower()}"
    needed = sum(-(-f.stat().st_size // PAGE) for f in unbroken.path.rglob("*") if f.is_file())
    if number % 2:
        lab.train(command, "train.stop_after=2", into="disk/run")
    else:
        lab.write("disk/other", "x")
    needed -= shutil.disk_usage(disk.path).used // PAGE
    disk.leave_free(number and int((number + dice(layout, number).random()) / 8 * needed))
    full = lab.start("run", command, "run_dir=disk/run")
    wait_until(full.has_ended)
    assert_names(full, "No space left on device")
    disk.set("size=16m")
    assert_recovers(lab, command, unbroken, into="disk/run")
    count("A full disk", "refused at the start" if full.code == 2 else "failed")


def obey_permissions():
    """Root gives up the capability to ignore them, for this process and those it forks."""
    if os.geteuid() == 0:
        libc, header = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0)
        sets = (ctypes.c_uint32 * 6)()
        assert libc.capget(header, sets) == 0
        sets[0] &= ~(1 << 1)  # CAP_DAC_OVERRIDE, in the effective set.
        assert libc.capset(header, sets) == 0


MOMENTS = [
    (".", "new"),
    *itertools.product(("run", "run/checkpoints"), ("paused", "running")),
]


@cases(
    "layout, folder, when",
    [(layout, *moment) for layout in ("single", "DDP") for moment in MOMENTS],
    quick=[("single", "run", "paused"), ("single", "run", "running")],
)
def test_an_unwritable_folder(lab, single, count, layout, folder, when):
    command, closed = LAYOUTS[layout], lab.path / folder
    if when == "paused":
        lab.train(command, "train.stop_after=3")
    if when != "running":
        closed.chmod(0o555)
    env = {"FAULT": "wait:train:5:0"} if when == "running" else {}
    blocked = lab.start("run", command, "run_dir=run", env=env, before=obey_permissions)
    if when == "running":
        blocked.wait_for((lab.path / "waiting").exists)
        closed.chmod(0o555)
        lab.write("go", "")
    wait_until(blocked.has_ended)
    closed.chmod(0o755)
    assert_names(blocked, "Permission denied")
    assert_recovers(lab, command, single(command))
    count("An unwritable folder", when)
