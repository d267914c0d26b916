"""Times training steps. All sides are alive at once, and only one is not stopped."""

import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

from benchmarks.speed.pairing import play_rounds
from benchmarks.speed.processes import PATIENCE_SECONDS, Side, Started, start
from benchmarks.speed.records import Follower

CPU_TURN_SECONDS = 0.1
GPU_TURN_SECONDS = 60.0
"""A whole round, because a stopped process's kernels would run on into the next side's turn."""


class Steps(NamedTuple):
    milliseconds: list[float]
    """For one step, in each round."""
    loss: float


class Trainee:
    """A side that is past its start-up, and stopped."""

    def __init__(self, started: Started) -> None:
        self._started, self._seconds_at_this_step = started, 0.0
        record, began = started.folder / "run/metrics.jsonl", time.monotonic()
        while not (record.exists() and record.stat().st_size):
            self._check(time.monotonic() - began)
            time.sleep(0.005)
        time.sleep(started.side.settling_seconds)
        started.find_groups()
        started.send(signal.SIGSTOP)
        self.follower = Follower(record)

    @property
    def step(self) -> int:
        return self.follower.step

    def take_turn(self, seconds: float, goal: int) -> float:
        self._started.find_groups()
        began = time.perf_counter()
        self._started.send(signal.SIGCONT)
        while self.step < goal and (left := began + seconds - time.perf_counter()) > 0:
            self.follower.wait(left)
        self._started.send(signal.SIGSTOP)
        taken = time.perf_counter() - began
        self._seconds_at_this_step = (
            0.0 if self.step >= goal else self._seconds_at_this_step + taken
        )
        self._check(self._seconds_at_this_step)
        return taken

    def _check(self, seconds_waited: float) -> None:
        if self._started.process.poll() is not None:
            raise self._started.failure("ended early")
        if seconds_waited > PATIENCE_SECONDS:
            raise self._started.failure("makes no progress")


def steps_needed(block: int, rounds: int) -> int:
    """With room to spare, so that no side reaches its end and starts to evaluate or save."""
    return block * (rounds + 1000)


def time_steps(sides: Sequence[Side], block: int, rounds: int, turn: float) -> dict[str, Steps]:
    """A round is the `block` steps from one logged row to the next."""
    with ExitStack() as stack:
        trainees = []
        for side in sides:
            trainees.append(Trainee(stack.enter_context(start(side))))
            stack.enter_context(closing(trainees[-1].follower))
        # Each was stopped some way past a row, so an untimed round lines them up.
        first = block * (max(trainee.step for trainee in trainees) // block + 1)
        play_rounds(trainees, [first], turn)
        goals = [first + block * (number + 1) for number in range(rounds)]
        times = play_rounds(trainees, goals, turn)
    return {
        side.name: Steps([1000 * one / block for one in own], trainee.follower.losses[goals[-1]])
        for side, trainee, own in zip(sides, trainees, times, strict=True)
    }
