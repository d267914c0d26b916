import signal
import socket
import sys

import psutil
import pytest

from tests.support import toys
from tests.support.lab import REPOSITORY, assert_gone

TWO = f"{toys.IDS} hardware.devices=2 checkpoint.every=2"


@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_rank_fails_the_run_by_name(lab, rank):
    run = lab.train(TWO, "hardware.workers=1", env={"FAULT": f"SIGKILL:train:5:{rank}"}, code=1)
    assert run.result["status"] == "failed"
    for text in (run.result["reason"], run.log, lab.last.err):
        assert f"rank {rank} was killed by SIGKILL" in text
    assert lab.train(TWO).state == ("finished", 20)


def test_ranks_listen_on_loopback_only_and_die_with_their_parent(lab):
    command = lab.start(
        "run", TWO, "hardware.workers=1 run_dir=run", env={"FAULT": "wait:train:5:0"}
    )
    command.wait_for((lab.path / "waiting").exists)
    children = command.descendants()
    sockets = [s for child in children for s in child.net_connections()]
    assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    command.signal(signal.SIGKILL)
    assert_gone(children)
    assert lab.train(TWO).state == ("finished", 20)


def test_threads(lab):
    assert lab.train(toys.IDS, "hardware.threads=3").result["legs"][0]["threads"] == 3


def test_torchrun_gives_the_run_that_evensteps_own_ranks_give(lab):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = (
        f"-m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={port}"
    )
    finished = lab.execute(
        [sys.executable],
        torchrun,
        [REPOSITORY / "run.py"],
        f"{toys.NOISY} run_dir=torchrun",
        env={"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
    )
    assert finished.stdout.count("Finished at step 12") == 1
    lab.run("torchrun").assert_identical_to(lab.train(toys.NOISY, "hardware.devices=2"))


def test_a_device_count_that_contradicts_torchrun_is_refused(lab):
    env = {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1"}
    assert "torchrun started 4" in lab.refused("run", TWO, env=env)
