"""A large sweep and a long run keep their pace, memory and open files."""

import time
from contextlib import suppress
from typing import NamedTuple

import psutil

from evenstep.runs.metrics import last_training_row
from tests.support import toys
from tests.support.soak import full_only

MIB = 2**20
MOST_SECONDS = 900


class Sample(NamedTuple):
    done: int
    seconds: float
    memory: int
    files: int


def watch(command, done):
    """The command's own processor time, which does not depend on what else the machine does."""
    process, samples = psutil.Process(command.pid), []
    deadline = time.monotonic() + MOST_SECONDS
    while not command.has_ended():
        assert time.monotonic() < deadline
        with suppress(psutil.Error):
            seconds = sum(process.cpu_times()[:2])
            samples.append(Sample(done(), seconds, process.memory_info().rss, process.num_fds()))
        time.sleep(0.5)
    command.wait()
    return samples


def assert_flat(samples, total):
    """The second and third tenths against the eighth and ninth."""
    early = [s for s in samples if 0.1 * total <= s.done <= 0.3 * total]
    late = [s for s in samples if 0.7 * total <= s.done <= 0.9 * total]

    def pace(part):
        return 1000 * (part[-1].seconds - part[0].seconds) / (part[-1].done - part[0].done)

    memory = [max(s.memory for s in part) / MIB for part in (early, late)]
    files = [min(s.files for s in part) for part in (early, late)]
    assert memory[1] - memory[0] < 10
    assert files[1] <= files[0] + 2
    assert 0.5 < pace(late) / pace(early) < 2
    return (
        f"{memory[0]:.0f} to {memory[1]:.0f} MiB, {files[0]} to {files[1]} open files, "
        f"{pace(early):.2f} to {pace(late):.2f} ms of CPU each"
    )


@full_only
def test_a_sweep_of_a_thousand_jobs(lab, count):
    sweep = f"run -m {toys.IDS} train.duration=2 seed=range(1000)"
    command = lab.start(sweep)
    samples = watch(command, lambda: command.out.count("  finished  "))
    assert lab.statuses() == ["finished"] * 1000
    assert "1,000 done" in lab.evenstep(sweep).out
    count("A sweep of 1,000 jobs", assert_flat(samples, 1000))


@full_only
def test_a_run_of_200_000_steps(lab, count):
    often = "train.duration=200000 log.every=10 eval.every=500 checkpoint.every=500"
    command, run = lab.start("run", toys.IDS, often, "run_dir=run"), lab.run()
    samples = watch(
        command, lambda: (last_training_row(run.path / "metrics.jsonl") or {"step": 0})["step"]
    )
    assert run.state == ("finished", 200_000)
    assert run.steps("train/loss") == list(range(10, 200_001, 10))
    count("A run of 200,000 steps", assert_flat(samples, 200_000))
