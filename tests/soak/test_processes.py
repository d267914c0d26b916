"""One of a run's or a sweep's processes is killed, stopped or hangs."""

import itertools
import json
import signal

import psutil

from tests.support import toys
from tests.support.lab import wait_until
from tests.support.layouts import on
from tests.support.soak import (
    LAYOUTS,
    SINGLE,
    assert_no_strays,
    assert_recovers,
    cases,
    dice,
    full_only,
)
from tests.support.tripwire import RankFault

PARALLEL = {name: LAYOUTS[name] for name in ("DDP", "FSDP", "pipeline")}
PARALLEL["DDP on 4"] = f"{SINGLE} {on(4)} train.batch_size=8"
FATES = ("killed", "stopped", "hung")


@cases(
    "layout, rank, fate",
    itertools.product(PARALLEL, (0, 1), FATES),
    quick=[("DDP", 0, "stopped")],
)
def test_one_rank_is_named(lab, single, count, layout, rank, fate):
    command, step = PARALLEL[layout], dice(layout, rank, fate).randint(2, 9)
    fault = RankFault(rank, step, fate)
    run = lab.train(command, "parallel.timeout=2s", before=fault.install, code=1)
    cause = (
        "was killed by SIGKILL" if fate == "killed" else "did not answer within parallel.timeout"
    )
    assert run.result["status"] == "failed"
    for text in (run.result["reason"], run.log, lab.last.err):
        assert f"rank {rank} {cause}" in text
    assert (f"Rank {rank} is stopped" in lab.last.err) == (fate == "stopped")
    assert_recovers(lab, command, single(command))
    count(f"One rank {fate}", layout)


@full_only
def test_a_stopped_rank_that_is_continued_does_no_harm(lab, single, count):
    command = lab.start(
        "run", LAYOUTS["DDP"], "run_dir=run", before=RankFault(1, 5, "stopped").install
    )
    command.wait_for(lambda: "kill -CONT" in command.err)
    psutil.Process(int(command.err.split()[-1])).resume()
    command.wait()
    lab.run().assert_identical_to(single(LAYOUTS["DDP"]))
    count("One rank stopped", "continued in time")


@cases("layout, number", itertools.product(("single", "DDP"), range(3)), quick=[])
def test_a_killed_data_worker_is_named(lab, single, count, layout, number):
    rng, command = dice(layout, number), f"{LAYOUTS[layout]} hardware.workers=2"
    env = {"FAULT": f"wait:train:{rng.randint(1, 4)}:0"}
    running = lab.start("run", command, "run_dir=run", env=env)
    running.wait_for((lab.path / "waiting").exists)
    main_rank = psutil.Process(json.loads((lab.path / "run/.lock").read_text())[1])
    (worker := rng.choice(main_rank.children())).kill()
    lab.write("go", "")
    running.wait(1)
    assert f"DataLoader worker (pid {worker.pid})" in lab.run().result["reason"].replace("(s)", "")
    assert_recovers(lab, command, single(LAYOUTS[layout]))
    count("A data worker killed", layout)


@cases("number", range(6), quick=[])
def test_a_sweep_whose_parent_is_killed_does_what_is_left(lab, single, count, number):
    sweep, rng = f"run -m {SINGLE} seed=0,1,2,3", dice("sweep", number)
    # The first cases wait for jobs to save, and the last for their tickets alone.
    sign, enough = ("ticket.json", 1) if number == 5 else ("checkpoints", rng.randint(1, 3))
    parent = lab.start(sweep)
    wait_until(lambda: len([*lab.path.glob(f"runs/*/*/{sign}")]) >= enough)
    parent.signal(signal.SIGKILL)
    parent.wait(-signal.SIGKILL)
    assert_no_strays(lab)
    assert not {"running", "queued"} & set(lab.statuses())
    lab.evenstep(sweep)
    assert len(lab.runs()) == 4
    for run in lab.runs():
        run.assert_identical_to(single(f"{SINGLE} seed={run.config['seed']}"))
    count("A sweep's parent killed", "finished")


def test_the_next_start_tells_of_one_that_was_killed_whole(lab):
    lab.train(toys.IDS, env={"FAULT": "SIGKILL:train:5:0"}, code=-9)
    assert "was killed" in lab.train(toys.IDS).log
