"""Each file of a run in turn is truncated, altered or missing; a folder is copied as it runs."""

import functools
import itertools
import re
import shutil
import subprocess

import pytest

from tests.support.lab import Lab, wait_until
from tests.support.soak import IS_FULL, LAYOUTS, SINGLE, cases, dice

HARMS = ("truncated", "altered", "missing")
QUICK_FILES = ("config.yaml", "metrics.jsonl", "model.safetensors", "preprocessing/samples.json")
STATES = [("single", "paused"), ("single", "finished"), ("FSDP", "paused")]


@pytest.fixture(scope="module")
def intact(tmp_path_factory, single):
    @functools.cache
    def train(layout, state):
        if state == "finished":
            return single(LAYOUTS[layout])
        return Lab(tmp_path_factory.mktemp("paused")).train(LAYOUTS[layout], "train.stop_after=6")

    return train


def damage(file, harm, rng):
    content = bytearray(file.read_bytes())
    if harm == "missing":
        return file.unlink()
    if harm == "truncated":
        return file.write_bytes(content[: rng.randrange(len(content) - 1 or 1) if content else 0])
    if file.name == "metrics.jsonl":  # One digit, so that it still parses.
        content[rng.choice([m.end() for m in re.finditer(rb"\d\.(?=[0-7])", content)])] ^= 1
    elif content:
        content[rng.randrange(len(content))] ^= 0xFF
    return file.write_bytes(content or b"?")


def go_on(lab, command, unbroken, into):
    """Only a record cannot be made anew, so only it may stop the command."""
    run, before = lab.run(into), lab.run(into).checkpoints
    again = lab.start("run", command, f"run_dir={into}")
    wait_until(again.has_ended)
    assert "Traceback" not in again.text
    if again.code:
        assert re.search("metrics.jsonl is (damaged|missing)", again.wait(2).err), again.text
        assert run.checkpoints == before or "is damaged: " in again.err
        run = lab.train(command, "log.accept_gaps=true", into=into)
        assert run.state == unbroken.state
        run.assert_weights_match(unbroken)
        assert "nothing is trained" in lab.evenstep("run", command, f"run_dir={into}").out
        return "refused by name"
    run.assert_identical_to(unbroken)
    return "finished"


@cases(
    "layout, state, harm",
    [(*state, harm) for state in STATES for harm in HARMS],
    quick=[("single", "paused", "truncated"), ("single", "finished", "altered")],
)
def test_each_file_in_turn(lab, single, intact, count, layout, state, harm):
    source, command = intact(layout, state).path, LAYOUTS[layout]
    names = sorted(str(file.relative_to(source)) for file in source.rglob("*") if file.is_file())
    if layout != "single":
        names = [name for name in names if name.startswith("checkpoints/step-6")]
    elif not IS_FULL:
        names = [name for name in names if name in QUICK_FILES]
    assert names
    for name in names:
        print(f"{name} is {harm}.")
        shutil.rmtree(lab.path / "run", ignore_errors=True)
        shutil.copytree(source, lab.path / "run")
        damage(lab.path / "run" / name, harm, dice(layout, state, harm, name))
        outcome = go_on(lab, command, single(command), "run")
        assert outcome == "finished" or name == "metrics.jsonl"
        if name.startswith(("config", "preprocessing")):
            lab.evenstep("eval run")
        count(f"A file {harm}", outcome)


@cases(
    "name, harm",
    itertools.product(("model.safetensors", "metrics.jsonl"), ("truncated", "missing")),
    quick=[("model.safetensors", "truncated")],
)
def test_a_sweep_notices_a_damaged_finished_run(lab, single, count, name, harm):
    sweep = f"run -m {SINGLE} seed=0,1"
    lab.evenstep(sweep)
    (run,) = [run for run in lab.runs() if run.config["seed"] == 0]
    damage(run.path / name, harm, dice(name, harm))
    (entry,) = [entry for entry in lab.status() if entry["status"] != "finished"]
    assert (entry["status"], name in entry["detail"]) == ("failed", True)
    if name == "metrics.jsonl":
        assert name in lab.evenstep(sweep, code=1).out
        assert "log.accept_gaps=true" in run.log
    else:
        lab.evenstep(sweep)
        run.assert_identical_to(single(SINGLE))
    count(f"A file {harm}", "noticed by a sweep")


@cases("number", range(3), quick=[])
def test_a_folder_that_is_copied_while_it_runs(lab, single, count, number):
    command, rng = f"{SINGLE} train.duration=200", dice("copy", number)
    running = lab.start("run", command, "run_dir=run")
    steps = sorted(rng.sample(range(2, 120), 4))
    for step in steps:
        wait_until(lambda step=step: len(lab.run().rows("train/loss")) >= step)
        # It fails on files that are pruned meanwhile, and copies the rest.
        subprocess.run(["cp", "-r", "run", f"copy{step}"], cwd=lab.path, capture_output=True)
        assert lab.run(f"copy{step}").state[0] == "running"
    running.wait()
    lab.run().assert_identical_to(single(command))
    for step in steps:
        count("A folder copied while it runs", go_on(lab, command, single(command), f"copy{step}"))
