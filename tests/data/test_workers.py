"""How many workers load, how far ahead, and on which cores."""

import os

import pytest

from evenstep.parallel import world as pinning
from tests.support import toys
from tests.support.lab import wait_until

CORES = sorted(os.sched_getaffinity(0))
PLACED = """
import os, time
from tests.support import toys

class Placed(toys.Ids):
    def __getitem__(self, index):
        toys.trace("cores", sorted(os.sched_getaffinity(0)))
        time.sleep(0.01)
        return super().__getitem__(index)

def placed():
    return {"train": Placed(100)}
"""


@pytest.fixture
def placed(lab):
    lab.write("mine.py", PLACED)
    lab.env["TRACE"] = str(lab.path)
    return f"{toys.IDS} data._target_=mine.placed train.duration=1 train.batch_size=2"


@pytest.mark.parametrize("prefetch", [1, 5])
def test_workers_load_as_far_ahead_as_asked(lab, prefetch):
    env = {"TRACE": str(lab.path), "FAULT": "wait:train:1:0"}
    settings = f"train.shuffle=false hardware.workers=1 hardware.prefetch={prefetch}"
    command = lab.start("run", toys.IDS, settings, "+data.val=0 train.duration=1", env=env)
    ahead = set(range(10 * (1 + prefetch)))
    wait_until(lambda: ahead <= set(*toys.read_trace(lab.path, "loads")))
    lab.write("go", "")
    command.wait()
    assert set(*toys.read_trace(lab.path, "loads")) == ahead | {99}


def test_tuning_takes_the_fastest_number_and_changes_nothing(lab, placed):
    run = lab.train(placed, "hardware.workers=2 hardware.tune_workers=4")
    line = next(line for line in lab.last.out.splitlines() if "a batch loads in" in line)
    times = [part.split()[::3] for part in line.rstrip(".").partition(" in ")[2].split(", ")]
    found = {int(workers): float(time) for time, workers in times}
    assert list(found) == [0, 1, 2]
    assert found[run.result["legs"][0]["workers"]] == min(found.values())
    run.assert_identical_to(lab.train(placed, into="plain"))


@pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
@pytest.mark.parametrize("kind", ["cores", "numa"])
def test_each_rank_and_its_workers_are_pinned(lab, placed, kind, monkeypatch):
    half = len(CORES) // 2
    shares = [CORES[:half], CORES[half:]] if kind == "cores" else [CORES[::2], CORES[1::2]]
    for node, cores in enumerate([CORES[::2], CORES[1::2]]):
        for core in cores:
            (lab.path / f"devices/system/cpu/cpu{core}/node{node}").mkdir(parents=True)
    monkeypatch.setattr(pinning, "SYSTEM", lab.path)
    devices = 2 if kind == "cores" else 1
    lab.train(placed, f"hardware.pin={kind} hardware.devices={devices} hardware.workers=1")
    seen = [{tuple(cores) for cores in rank} for rank in toys.read_trace(lab.path, "cores")]
    assert seen == [{tuple(share)} for share in shares[:devices]]
