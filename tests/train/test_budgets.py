"""Durations in samples, tokens and epochs come to what they say."""

import itertools

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from evenstep.config.plan import DataSize, Start, make_plan
from tests.support import toys
from tests.support.settings import make_settings

GO_ON = "init.path=first init.load=all"
SEQUENCES = """
import torch
from torch.nn.utils.rnn import pad_sequence

class Sequences(torch.utils.data.Dataset):
    def __init__(self, usual, odd, at):
        self.lengths = [odd if index == at else usual for index in range(40)]
    def __len__(self):
        return 40
    def __getitem__(self, index):
        ids = (torch.arange(self.lengths[index] + 1) + index) % 11
        return ids[:-1], ids[1:]
    def collate_fn(self, samples):
        inputs, targets = zip(*samples)
        return pad_sequence(inputs, True), pad_sequence(targets, True, -100)

class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples, self.collate_fn = samples, samples.collate_fn
    def __iter__(self):
        return (self.samples[index] for index in range(40))

def load(usual=6, odd=6, at=22, stream=False):
    samples = Sequences(usual, odd, at)
    return {"train": Stream(samples) if stream else samples}
"""
MINE = f"{toys.SEQUENCES} data._target_=mine.load train.batch_size=4 train.shuffle=false"


def test_samples_count_from_what_the_earlier_run_has_seen(lab):
    data = f"{toys.SEQUENCES} +data.train=400"
    lab.train(data, "train.batch_size=20 train.duration=2000samples", into="first")
    command = f"{data} {GO_ON} train.batch_size=40 train.duration=6000samples optimizer.lr=0.01"
    command += " scheduler=step scheduler.every=1200samples scheduler.gamma=0.5"
    command += " scheduler.warmup=2200samples eval.every=1200samples eval.after=3000samples"
    lab.train(command, "train.stop_after=30")
    (lab.path / "first").rename(lab.path / "moved")
    run = lab.train(command)
    samples = dict(zip(run.steps("samples"), run.series("samples"), strict=True))
    assert (run.state, samples[200]) == (("finished", 200), 6000)
    assert [samples[step] for step in run.steps("val/loss")] == [3600, 4800, 6000]
    for row in run.rows("train/lr"):
        before = row["samples"] - 40
        if before >= 2200:
            assert row["train/lr"] == 0.01 * 0.5 ** (before // 1200)
        else:
            assert 0.009 < row["train/lr"] < 0.01


def test_tokens_count_with_the_context_that_they_had(lab):
    lab.train(toys.SEQUENCES, "+data.train=36 train.duration=720tokens", into="first")
    command = f"{toys.SEQUENCES} {GO_ON} +data.train=36 +data.length=3 train.duration=864tokens"
    # The new val is halves of trained sequences, which no digest recognises.
    assert "eval.trust_holdout" in lab.refused("run", command)
    run = lab.train(command, "eval.trust_holdout=true")
    assert run.series("tokens") == [756, 792, 828, 864]
    assert "total length" in lab.refused(
        "run", toys.SEQUENCES, GO_ON, "+data.length=3 train.duration=700tokens"
    )


@pytest.mark.parametrize(("change", "steps"), [("train.batch_size=5", 8), ("+data.train=60", 5)])
def test_epochs_count_from_the_passes_that_are_done(lab, change, steps):
    lab.train(toys.SEQUENCES, "train.duration=2epochs", into="first")
    run = lab.train(toys.SEQUENCES, GO_ON, change, "train.duration=4epochs eval.every=1epoch")
    assert run.steps("val/loss") == [8 + steps, 8 + 2 * steps]
    assert run.series("epoch")[-1] == 4


def test_skipped_data_is_no_trained_epoch(lab):
    lab.train(toys.SEQUENCES, "train.duration=2epochs train.skip=5", into="first")
    assert lab.plan(toys.SEQUENCES, GO_ON, "train.duration=3epochs")["steps"] == 12


@given(*[st.integers(1, 60)] * 4, st.integers(1, 500), st.none() | st.integers(1, 9))
def test_going_on_takes_the_fewest_steps_that_reach_the_samples(
    size, batch, first, seen, more, restart
):
    train = {"batch_size": batch, "duration": f"{seen + more}samples"}
    train |= {"epoch_length": restart, "restart_data": True} if restart else {}
    start = Start(first, seen, offset=seen % size)
    plan = make_plan(make_settings(train=train), DataSize(size), start)
    assume(plan.epoch.samples_in(first) != seen)
    offset = start.offset
    for step in itertools.count(first + 1):
        taken = min(batch, size - offset)
        more, offset = more - taken, (offset + taken) % size
        offset = 0 if restart and step % restart == 0 else offset
        if more <= 0:
            break
    assert plan.steps == step


@pytest.mark.parametrize(
    "arguments",
    [
        "+data.odd=30 train.duration=9600tokens",
        "+data.odd=5 scheduler.warmup=48tokens",
        "+data.odd=5 +data.stream=true train.duration=9600tokens",
    ],
)
def test_ragged_samples_have_no_budget_in_tokens(lab, arguments):
    lab.write("mine.py", SEQUENCES)
    assert "differ in length" in lab.refused("run", MINE, arguments)


@pytest.mark.parametrize("arguments", ["+data.odd=30", "+data.odd=2 hardware.devices=2"])
def test_the_count_of_tokens_ends_where_the_samples_turn_out_ragged(lab, arguments):
    lab.write("mine.py", SEQUENCES)
    run = lab.train(MINE, arguments)
    assert run.series("tokens") == [24, 48, 72, 96, 120]
    assert "tokens" not in run.result["metrics"]


def test_collated_samples_of_one_length_have_a_budget_in_tokens(lab):
    lab.write("mine.py", SEQUENCES)
    assert lab.train(MINE, "train.duration=72tokens").series("tokens") == [24, 48, 72]


def test_an_uncounted_streams_short_batches_count_for_what_they_hold(lab):
    lab.write("mine.py", SEQUENCES)
    run = lab.train(MINE, "+data.stream=true train.batch_size=30 train.duration=120samples")
    assert run.series("samples") == [30, 40, 70, 80, 110, 120]
    assert (run.state, run.result["steps"]) == (("finished", 6), 6)
