"""Starting a new run from another's weights or checkpoint."""

import pickle
from pathlib import Path

import pytest
import torch

from tests.support import toys

STILL = "optimizer=sgd optimizer.lr=0 train.duration=1 seed=5"


def test_a_finished_run_goes_on_for_longer_exactly_as_a_longer_one_would(lab):
    lab.train(toys.NOISY, "train.duration=100", into="short")
    message = lab.refused("run", toys.NOISY, "train.duration=150 run_dir=short")
    assert "train.duration was 100 and is now 150" in message
    assert "init.path=short init.load=all" in message

    command = f"{toys.NOISY} train.duration=150 init.path=short init.load=all"
    lab.train(command, "train.stop_after=10")
    run = lab.train(command)
    assert run.steps("train/loss") == list(range(101, 151))
    run.assert_weights_match(lab.train(toys.NOISY, "train.duration=150", into="long"))


def test_going_on_uses_the_new_settings_and_not_the_saved_ones(lab):
    lab.train(toys.NOISY, into="first")
    command = f"{toys.NOISY} train.duration=14 init.path=first init.load=all optimizer.lr=0.5"
    run = lab.train(command)
    assert run.series("train/lr") == [0.5, 0.5]
    other = lab.train(command, "optimizer.weight_decay=1", into="decayed")
    assert other.series("train/loss")[-1] != run.series("train/loss")[-1]


def test_each_part_is_taken_only_if_asked_for(lab):
    lab.train(toys.NOISY, into="first")
    runs = {
        parts: lab.train(toys.NOISY, f"train.duration=14 init.path=first init.load={parts}", into=n)
        for n, parts in enumerate(["model", "[model,optimizer]", "[model,progress]", "all"])
    }
    assert [run.steps("train/loss")[0] for run in runs.values()] == [1, 1, 13, 13]
    assert len({run.series("train/loss")[-1] for run in runs.values()}) == 4


@pytest.mark.parametrize(
    "source", ["first", "first/model.safetensors", "first/checkpoints/step-12", "weights.pt"]
)
def test_weights_come_from_a_run_a_checkpoint_or_a_file(lab, source):
    first = lab.train(toys.NOISY, into="first")
    torch.save(first.weights, lab.path / "weights.pt")
    lab.train(toys.NOISY, STILL, f"init.path={source}").assert_weights_match(first)


def test_other_weights_at_the_same_path_make_another_run(lab):
    def run_id(seed):
        torch.manual_seed(seed)
        torch.save(toys.Noisy().state_dict(), lab.path / "weights.pt")
        return lab.plan(toys.NOISY, "init.path=weights.pt")["run_id"]

    assert run_id(0) != run_id(1)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("init.path=first +model.width=4", "embedding.weight ([11, 8] against [11, 4])"),
        ("init.path=first init.load=all", "total length"),
        ("init.path=first init.load=[model,optimizer] optimizer=sgd", "state of adamw"),
        ("init.path=first/model.safetensors init.load=all", "only weights"),
        ("init.path=first/log.txt", "not an intact file of weights"),
        ("init.path=.", "no intact checkpoint"),
    ],
)
def test_mistakes(lab, arguments, expected):
    lab.train(toys.SEQUENCES, into="first")
    assert expected in lab.refused("run", toys.SEQUENCES, arguments)


def test_loading_weights_runs_no_code(lab):
    class Payload:
        def __reduce__(self):
            return Path.touch, (lab.path / "ran",)

    lab.write("weights.pt", pickle.dumps(Payload()))
    assert "not an intact file" in lab.refused("run", toys.NOISY, "init.path=weights.pt")
    assert not (lab.path / "ran").exists()


def test_a_run_goes_on_after_its_origin_is_gone(lab):
    first = lab.train(toys.NOISY, into="first")
    command = f"{toys.NOISY} train.duration=20 init.path=first init.load=all"
    unbroken = lab.train(command, into="unbroken")
    lab.train(command, "train.stop_after=3")
    first.path.rename(lab.path / "moved")
    lab.train(command).assert_identical_to(unbroken)
