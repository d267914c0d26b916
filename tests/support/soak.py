"""What the fault runner's cases share. EVENSTEP_SOAK=SEED runs them all, and not a few."""

import os
import random
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support import toys
from tests.support.lab import assert_gone
from tests.support.layouts import GPT, on

IS_FULL = "EVENSTEP_SOAK" in os.environ
SEED = os.environ.get("EVENSTEP_SOAK") or "0"

SAVING = "eval.every=4 checkpoint.every=2 checkpoint.keep=2"
SINGLE = f"{toys.NOISY} {SAVING}"
LAYOUTS = {
    "single": SINGLE,
    "DDP": f"{SINGLE} {on(2)}",
    "FSDP": f"{GPT} {SAVING} {on(2, 'fsdp')}",
    "pipeline": f"{GPT} {SAVING} {on(2, 'pipeline=2 micro=6')}",
}


def full_only(test):
    test.__test__ = IS_FULL
    return test


def cases(names, everything, quick):
    """The soak gets `everything`, and the ordinary tests those that are `quick`."""
    everything = list(everything)
    assert all(case in everything for case in quick)
    return (
        pytest.mark.parametrize(names, everything if IS_FULL else quick)
        if IS_FULL or quick
        else full_only
    )


def dice(*purpose):
    return random.Random(repr((SEED, *purpose)))


def processes_in(folder):
    """Every process of a command works in its folder, even one that has left the session."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if Path(process.cwd()).is_relative_to(folder):
                found.append(process)
    return found


def assert_no_strays(lab):
    assert_gone(processes_in(lab.path))


def assert_recovers(lab, command, unbroken, into="run"):
    """The same command goes on from the last checkpoint, or a later one, and ends as unbroken."""
    assert_no_strays(lab)
    run = lab.run(into)
    saved = max(run.checkpoints, default=0)
    log = run.log if (run.path / "log.txt").exists() else ""
    announced = [
        int(line.split()[-1][:-1]) for line in log.split("\n")[:-1] if "Saved step" in line
    ]
    assert saved >= max(announced, default=0)
    was_finished = (run.path / "result.json").exists() and run.state[0] == "finished"

    lab.train(command, into=into).assert_identical_to(unbroken)
    assert was_finished or run.result["legs"][-1]["first_step"] == saved
    assert run.checkpoints == unbroken.checkpoints
    assert not [*run.path.rglob("*.partial"), *run.path.rglob("damaged-*")]
    assert_no_strays(lab)
