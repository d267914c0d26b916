"""SIGKILL at a seeded line of each phase of a run, and at seeded times."""

import functools
import itertools
import shutil
import signal
import time
from contextlib import suppress

import pytest

from tests.support.lab import Lab, wait_until
from tests.support.soak import LAYOUTS, assert_recovers, cases, dice
from tests.support.tripwire import PHASES, Survey, Tripwire

AIMED = [
    (layout, phase, number)
    for layout, phase in itertools.product(LAYOUTS, PHASES)
    for number in range(3 if phase == "training" else 8)
]
TIMED = list(itertools.product(LAYOUTS, range(7)))
ATTEMPTS = 10


@pytest.fixture(scope="module")
def paused(tmp_path_factory):
    @functools.cache
    def train(layout):
        return Lab(tmp_path_factory.mktemp("paused")).train(LAYOUTS[layout], "train.stop_after=3")

    return train


@pytest.fixture(scope="module")
def surveyed(tmp_path_factory):
    @functools.cache
    def survey(command, start):
        lab = Lab(tmp_path_factory.mktemp("survey"))
        begin(lab, start)
        lab.train(command, before=(tracer := Survey(lab.path / "lines")).install)
        return tracer.visits()

    return survey


def begin(lab, start):
    shutil.rmtree(lab.path / "run", ignore_errors=True)
    if start:
        shutil.copytree(start.path, lab.path / "run")


@cases(
    "layout, phase, number",
    AIMED,
    quick=[("single", phase, 0) for phase in PHASES if phase != "training"],
)
def test_a_kill_at_a_line(lab, single, paused, surveyed, count, layout, phase, number):
    rng, witness = dice(layout, phase, number), lab.path / "landed"
    in_background = phase == "background saving" or (number % 4 == 3 and phase != "saving")
    command = f"{LAYOUTS[layout]} checkpoint.background={str(in_background).lower()}"
    start = paused(layout) if number % 2 else None
    visits = surveyed(command, start)
    sites = sorted(site for site in visits if site.phase == phase)
    # How often some lines run depends on the clock, so a visit may not come.
    for _ in range(ATTEMPTS):
        begin(lab, start)
        site, victim = rng.choice(sites), rng.choice(["rank", "command", "all", "all"])
        wire = Tripwire(site, rng.randint(1, visits[site]), victim, witness)
        killed = lab.start("run", command, "run_dir=run", before=wire.install)
        wait_until(killed.has_ended)
        if witness.exists():
            break
    print(f"Killed {victim} at {site}.")
    if victim == "rank" and layout != "single":
        assert f"rank {site.rank} was killed by SIGKILL" in killed.wait(1).err
    else:
        killed.wait(-signal.SIGKILL)
    assert_recovers(lab, command, single(LAYOUTS[layout]))
    count(f"SIGKILL: {witness.read_text()}", layout)


@cases("layout, number", TIMED, quick=[("single", 0)])
def test_a_kill_at_a_time(lab, single, count, layout, number):
    """These also land inside torch, safetensors and system calls."""
    rng, command, unbroken = dice(layout, number), LAYOUTS[layout], single(LAYOUTS[layout])
    started = time.monotonic()
    lab.train(command, into="timed")
    moment = rng.random() * (time.monotonic() - started)
    for _ in range(ATTEMPTS):
        begin(lab, None)
        killed = lab.start("run", command, "run_dir=run")
        time.sleep(moment)
        with suppress(ProcessLookupError):
            killed.signal(signal.SIGKILL, whole_group=number % 2 == 1)
        wait_until(killed.has_ended)
        if killed.code:
            break
        moment *= 0.7
    killed.wait(-signal.SIGKILL)
    assert_recovers(lab, command, unbroken)
    count("SIGKILL: at a random time", layout)
