"""A user's IterableDataset."""

import pytest

from tests.support.layouts import assert_same_run, on
from tests.support.streams import STREAM, ids_by_step

WINDOWS = f"{STREAM} train.shuffle_window=30"


def test_a_short_stream_goes_round_again(lab):
    run = lab.train(STREAM, "+data.train=10 train.batch_size=2 train.duration=50")
    assert run.state == ("finished", 50)
    assert (run.series("samples")[-1], run.series("epoch")[-1]) == (100, 10)
    assert run.series("epoch")[3:6] == [0, 1, 1]


def test_a_schedule_with_a_horizon_needs_the_length(lab):
    unbuildable = "model._target_=torch.nn.Linear +model.in_features=-1 +model.out_features=1"
    message = lab.refused("run", STREAM, "train.duration=3epochs scheduler=cosine", unbuildable)
    assert "train.samples_per_epoch" in message
    assert "train.duration in steps" in message


@pytest.mark.parametrize(
    "settings",
    ["train.duration=2.5epochs", "scheduler.warmup=1epoch", "train.duration=2epochs log.every=10%"],
)
def test_other_lengths_that_cannot_be_known_are_refused(lab, settings):
    assert "length of the stream" in lab.refused("plan", STREAM, settings)


def test_no_count_of_epochs_is_invented(lab):
    assert lab.plan(STREAM, "scheduler=cosine")["steps_per_epoch"] is None
    assert "length     20 steps at batch 10\n" in lab.evenstep("plan", STREAM).out


def test_epochs_of_unknown_length_with_a_constant_rate(lab):
    command = f"{STREAM} +data.train=25 train.duration=3epochs eval.every=1epoch scheduler.warmup=2"
    assert lab.plan(command)["steps"] is None
    assert lab.train(command, "train.stop_after=1epoch").state == ("paused", 3)
    assert "paused" in lab.evenstep("status run").out
    run = lab.train(command)
    assert (run.state, run.steps("val/loss")) == (("finished", 9), [3, 6, 9])
    assert run.series("samples") == [10, 20, 25, 35, 45, 50, 60, 70, 75]


@pytest.mark.parametrize(
    ("size", "warning"), [(40, None), (None, "more than 40"), (35, "repeated to fill")]
)
def test_a_stated_length_gives_the_plan(lab, size, warning):
    command = f"{STREAM} train.samples_per_epoch=40 train.duration=2epochs scheduler=cosine"
    steps = ids_by_step(lab, command, f"+data.train={size or 'null'} train.shuffle=false")
    assert [step[0] for step in steps] == [0, 10, 20, 30] * 2
    assert lab.run().series("epoch")[-1] == 2
    assert lab.last.err.count(warning or "Warning") == bool(warning)


def test_each_id_comes_once_on_two_ranks_with_workers(lab):
    command = f"{WINDOWS} train.duration=1epoch"
    alone = ids_by_step(lab, command)
    assert (
        ids_by_step(lab, command, "hardware.devices=2 hardware.workers=2", into="spread") == alone
    )
    ids = [number for step in alone for number in step]
    assert sorted(ids) == list(range(100)) != ids
    assert sorted(ids[30:60]) == list(range(30, 60))
    assert lab.run("spread").series("val/count") == [11]


@pytest.mark.parametrize(("stop", "workers"), [(13, 0), (3, 2), (10, 0)])
def test_resume_is_exact_within_a_window_at_its_end_and_at_an_epochs(lab, single, stop, workers):
    command = f"{WINDOWS} +data.noise=1"
    lab.train(command, f"train.stop_after={stop} hardware.workers={workers}")
    lab.train(command).assert_identical_to(single(command))


def test_uneven_ends_and_a_resume_on_another_layout(lab, single):
    command = (
        f"{WINDOWS} +data.train=37 +data.val=3 train.batch_size=12 train.duration=9 precision=fp64"
    )
    lab.train(command, on(2), "train.stop_after=5")
    assert_same_run(lab.train(command, on(3, "fsdp micro=2")), single(command))


def test_the_last_batch_is_dropped_or_refused_as_asked(lab):
    command = f"{STREAM} +data.train=25 train.duration=4"
    assert lab.train(command, "train.remainder=drop").series("epoch") == [0, 1, 1, 2]
    assert "last batch of 5" in lab.evenstep("run", command, "train.remainder=error", code=2).err


def test_splits_that_are_drawn_at_random_differ(lab):
    """With one sample each and no update, equal draws would give equal losses."""
    lab.write(
        "mine.py",
        "from tests.support.streams import Counter\n"
        "def load(): return dict.fromkeys(['train', 'val', 'test'], Counter(1, 1.0))",
    )
    found = lab.train(STREAM, "data._target_=mine.load train.duration=1 optimizer.lr=0").result[
        "metrics"
    ]
    assert len({round(found[f"{split}/loss"], 6) for split in ("train", "val", "test")}) == 3


def test_a_stream_that_reuses_its_tensor_is_refused(lab):
    code = "import torch\nclass Reusing(torch.utils.data.IterableDataset):\n"
    code += (
        "    def __iter__(self, x=torch.zeros(1)): return ((x.fill_(n), 0.0) for n in range(9))\n"
    )
    lab.write("mine.py", code + "def load(): return {'train': Reusing()}")
    assert "Yield a copy" in lab.refused("run", STREAM, "data._target_=mine.load")


@pytest.mark.parametrize("stop", [5, 10, 11])
def test_a_change_in_what_was_read_is_noticed_on_resume(lab, stop):
    """Within the first epoch, at its end, and in the next before the changed sample comes."""
    lab.train(WINDOWS, f"train.stop_after={stop}")
    marker = lab.write("changed", "")
    assert lab.train(WINDOWS, code=2).state == ("failed", stop)
    assert "The data has changed" in lab.last.err
    marker.unlink()
    assert lab.train(WINDOWS).state == ("finished", 20)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("+data.train=0", "the stream is empty"),
        ("train.shuffle=false train.shuffle_window=5", "only a shuffled stream"),
        ("data._target_=tests.support.toys.ids train.samples_per_epoch=5", "is counted"),
    ],
)
def test_refusals(lab, settings, expected):
    assert expected in lab.refused("run", STREAM, settings)
