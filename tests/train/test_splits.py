"""Further splits `val_NAME` and `test_NAME`, and `eval.train`."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.support import toys

COMMAND = (
    f"model=linear data=custom data._target_={toys.PREFIX}.given precision=fp64 "
    "train.batch_size=8 train.duration=6 eval.every=2 log.every=1"
)
STREAM = '''
import torch

class Counting(torch.utils.data.IterableDataset):
    """Its one position would be lost to a second reader."""
    def __iter__(self):
        self.position = 0
        return self
    def __next__(self):
        if self.position == 20:
            raise StopIteration
        self.position += 1
        return torch.tensor([self.position / 20]) + torch.rand(1), self.position % 2

def load():
    return {"train": Counting()}
'''


def save(lab, **spans):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(100, 4, dtype=torch.float64, generator=generator)
    splits = {name: (inputs[a:b], inputs[a:b, :3].argmax(1)) for name, (a, b) in spans.items()}
    torch.save({name: (x.clone(), y) for name, (x, y) in splits.items()}, lab.path / "data.pt")
    return splits


def test_each_split_is_scored_under_its_name(lab):
    splits = save(lab, test_far=(0, 5), train=(5, 30), val_b=(30, 37), val_a=(37, 48))
    assert "Choose from: val_a/loss, val_b/loss" in lab.refused("run", COMMAND)
    command = COMMAND, "eval.metric=val_b/accuracy eval.train=true hardware.devices=2"
    run = lab.train(*command)
    assert "25 train, 11 val_a, 7 val_b, 5 test_far" in run.log
    scored = lab.evenstep("eval run --json").json
    for name, (x, y) in splits.items():
        name = name.replace("train", "train_eval")
        loss = cross_entropy(x @ run.weights["weight"].T + run.weights["bias"], y).item()
        assert run.steps(f"{name}/loss") == ([6] if name == "test_far" else [2, 4, 6])
        for found in (run.result["metrics"], scored):
            assert found[f"{name}/loss"] == pytest.approx(loss, rel=1e-12)
            assert found[f"{name}/count"] == len(x)
        assert run.log.count(f"{name}/loss") == len(run.steps(f"{name}/loss")) + 1
    assert run.result["best"]["value"] == max(run.series("val_b/accuracy"))

    lab.train(*command, "train.stop_after=4", into="paused")
    lab.train(*command, into="paused").assert_identical_to(run)


def test_a_further_split_is_part_of_the_run_id(lab):
    ids = set()
    for further in ({}, {"val_a": (40, 50)}, {"val_a": (41, 51)}, {"test_a": (40, 50)}):
        save(lab, train=(0, 30), val=(30, 40), **further)
        ids.add(lab.plan(COMMAND)["run_id"])
    assert len(ids) == 4
    assert "no split val_a" in lab.refused("plan", COMMAND, "eval.metric=val_a/loss")


def test_a_further_split_loses_the_samples_that_were_trained_on(lab):
    save(lab, train=(0, 30), val=(30, 40), val_a=(40, 50))
    lab.train(COMMAND, into="first")
    save(lab, train=(60, 90), val=(30, 40), val_a=(26, 50), test_b=(20, 35))
    run = lab.train(COMMAND, "init.path=first")
    assert "trained on 4 of the 24 val_a samples" in run.log
    for found in (run.result["metrics"], lab.evenstep("eval first --json").json):
        assert [found[f"{split}/count"] for split in ("val", "val_a", "test_b")] == [10, 20, 5]


@pytest.mark.parametrize(
    "data",
    [toys.NOISY, f"{COMMAND} data._target_=counting.load train.shuffle=false"],
    ids=["augmented", "stream"],
)
def test_scoring_the_training_split_changes_nothing(lab, data):
    lab.write("counting.py", STREAM)
    plain = lab.train(data, "eval.every=1", into="plain")
    run = lab.train(data, "eval.every=1 eval.train=true")
    assert run.result["run_id"] == plain.result["run_id"]
    assert run.series("train/loss") == plain.series("train/loss")
    run.assert_weights_match(plain)
    assert set(run.series("train_eval/count")) == {30 if data == toys.NOISY else 20}
