"""W&B and the store are down at the start, in the middle or at the end."""

import shutil

from tests.support.lab import wait_until
from tests.support.soak import SINGLE, cases

MOMENTS = ("start", "middle", "end")


def held_run(lab, command, when):
    """At step 5, or at the last."""
    env = {"FAULT": f"wait:train:{12 if when == 'end' else 5}:0"}
    running = lab.start("run", command, "run_dir=run", env=env)
    running.wait_for((lab.path / "waiting").exists)
    return running


@cases("when", MOMENTS, quick=[])
def test_wandb_is_down(lab, wandb_server, single, count, when):
    lab.env["WANDB_MODE"] = "online"
    wandb_server.down = when == "start"
    running = held_run(lab, f"{SINGLE} wandb.timeout={6 if when == 'end' else 30}", when)
    if when != "start":
        running.wait_for(lambda: "W&B: " in running.out)
        wandb_server.down, seen = True, len(wandb_server.seen)
    if when == "middle":
        wait_until(lambda: len(wandb_server.seen) > seen)
        wandb_server.down = False
    lab.write("go", "")
    running.wait()
    (run := lab.run()).assert_identical_to(single(SINGLE))
    wandb_server.down = False
    if when == "end":
        assert "W&B did not finish" in running.err
    else:
        assert ("W&B failed online" in running.err) == (when == "start")
    lab.evenstep("sync run")
    history = wandb_server.history(run.result["wandb_id"])
    assert [row["step"] for row in history] == run.steps("step")
    count("W&B down", when)


@cases("when", MOMENTS, quick=[])
def test_the_store_is_down(lab, s3, single, count, when):
    command = f"{SINGLE} checkpoint.copy_to=s3://{s3.bucket}/runs"
    if when == "start":
        s3.fail("deny")
        assert "cannot be used" in lab.refused("run", command, "run_dir=run")
    else:
        running = held_run(lab, command, when)
        with_a_reason = "^(?!HEAD)"  # The answer to a HEAD has no body to give it in.
        if when == "middle":
            s3.fail("deny", with_a_reason)
            lab.write("go", "")
            running.wait_for(lambda: "Warning" in running.err)
            s3.mend()
        else:
            wait_until(lambda: any("step-10/manifest" in key for key in s3.keys()))  # noqa: SIM118
            s3.fail("deny", with_a_reason)
            lab.write("go", "")
        assert "the store is closed" in running.wait(int(when == "end")).err
        lab.run().assert_identical_to(single(SINGLE))
    s3.mend()
    shutil.rmtree(lab.train(command).path)
    lab.train(command).assert_identical_to(single(SINGLE))
    assert "nothing is trained" in lab.last.out
    count("The store down", when)
