"""Faults under a real Slurm. They stop its daemons, so nothing else may be using the cluster."""

import fcntl
import json
import os
from pathlib import Path

import psutil
import pytest

from tests.support.lab import assert_gone
from tests.support.soak import LAYOUTS, SINGLE, cases, processes_in

ON_TWO_NODES = f"{SINGLE} hardware=slurm_cpu hardware.nodes=2"


@pytest.fixture(autouse=True)
def one_at_a_time(cluster):
    with Path(os.environ["EVENSTEP_TEST_SLURM"], "soak.lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        yield


def held_job(lab, cluster, *settings):
    run = lab.train(ON_TWO_NODES, *settings, env={"FAULT": "wait:train:5:0"})
    cluster.wait_for((lab.path / "waiting").exists)
    return run, cluster.job_of(run)


def processes_of(lab, rank):
    """The task, and then its child, which trains."""
    tasks = [p for p in processes_in(lab.path) if p.environ().get("SLURM_PROCID") == str(rank)]
    tasks = [p for p in tasks if "SLURM_STEP_ID" in p.environ() and "python" in p.name()]
    return sorted(tasks, key=lambda process: len(process.parents()))


def assert_goes_on(lab, cluster, single):
    cluster.wait_for(lambda: set(cluster.jobs().values()) <= {"FAILED", "COMPLETED"})
    run = lab.train(ON_TWO_NODES, "hardware.wait=true")
    run.assert_identical_to(single(LAYOUTS["DDP"]))
    return run


@cases("fate, rank", [("killed", 0), ("killed", 1), ("stopped", 0), ("killed whole", 0)], quick=[])
def test_a_task_is_named(lab, cluster, single, count, fate, rank):
    run, job = held_job(lab, cluster, "parallel.timeout=15s")
    task, child = processes_of(lab, rank)
    assert rank or json.loads((run.path / ".lock").read_text())[1] == child.pid
    if fate == "killed whole":
        task.kill()
        assert_gone([child])  # Let go any sooner, it could take some more steps.
    else:
        child.kill() if fate == "killed" else child.suspend()
    lab.write("go", "")
    cluster.wait_for_states("FAILED")
    (entry,) = lab.status("run")
    cause = {"killed": "was killed by SIGKILL", "stopped": "did not answer"}.get(fate)
    assert entry["status"] == "failed"
    if cause:
        assert f"rank {rank} {cause}" in run.log
        assert f"rank {rank} {cause}" in entry["detail"]
    assert assert_goes_on(lab, cluster, single).result["legs"][-1]["first_step"] == 4
    assert cause or f"as Slurm job {job}, was killed" in run.log
    count("A Slurm task", fate)


@cases("node_is", ["back in time", "given up"], quick=[])
def test_a_nodes_daemon_is_stopped(lab, cluster, single, count, node_is):
    run, job = held_job(lab, cluster)
    pid_file = Path(os.environ["EVENSTEP_TEST_SLURM"], "slurmd-localhost.pid")
    (daemon := psutil.Process(int(pid_file.read_text()))).suspend()
    try:
        if node_is == "given up":
            # What the controller does by itself once SlurmdTimeout has passed.
            cluster.call("scontrol update NodeName=localhost State=DOWN Reason=silent")
            cluster.wait_for(lambda: cluster.jobs() != {job: "RUNNING"})
        lab.write("go", "")
        cluster.wait_for(lambda: run.state[0] != "running" or node_is == "given up")
    finally:
        daemon.resume()
        if node_is == "given up":
            cluster.call("scontrol update NodeName=localhost State=RESUME")
    assert_goes_on(lab, cluster, single)
    count("A Slurm node's daemon stopped", node_is)
