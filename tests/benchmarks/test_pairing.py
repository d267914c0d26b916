from dataclasses import dataclass

import pytest

from benchmarks.speed.pairing import paired_ratio, play_rounds


@dataclass
class DriftingMachine:
    now: float = 0.0

    def slowness(self):
        return 2.0 if self.now % 7 < 3 else 1.0


@dataclass
class Player:
    machine: DriftingMachine
    seconds_per_step: float
    step: int = 0

    def take_turn(self, seconds, goal):
        began = self.machine.now
        while self.step < goal and self.machine.now - began < seconds:
            self.machine.now += self.seconds_per_step * self.machine.slowness()
            self.step += 1
        return self.machine.now - began


def test_short_turns_find_the_true_ratios_on_a_machine_whose_speed_halves_now_and_then():
    machine = DriftingMachine()
    players = [Player(machine, 0.001 * cost) for cost in (1, 1.03, 2)]
    floor, close, slow = play_rounds(players, range(2000, 202_000, 2000), turn=0.05)
    assert max(floor) / min(floor) > 1.1
    assert paired_ratio(close, floor).median == pytest.approx(1.03, rel=0.01)
    assert paired_ratio(slow, floor).median == pytest.approx(2, rel=0.01)
