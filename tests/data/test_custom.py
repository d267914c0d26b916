import pytest

from tests.support import toys

CODE = """
import numpy as np
import torch
from torch.utils.data import Dataset, Subset, TensorDataset, random_split

PAIRS = TensorDataset(torch.arange(20.0).view(20, 1), torch.zeros(20))

class Unseeded(Dataset):
    def __len__(self): return 20
    def __getitem__(self, index): return np.random.default_rng().random(1), 0.0

class Ragged(Dataset):
    def __len__(self): return 20
    def __getitem__(self, index): return torch.ones(1 + index % 3), 0.0

class Padded(Ragged):
    def collate_fn(self, samples):
        inputs = torch.stack([x.sum(0, keepdim=True) for x, _ in samples])
        return inputs, torch.zeros(len(samples))

def bare(): return PAIRS
def misnamed(): return {"train": PAIRS, "valid": PAIRS}
def empty(): return {"train": []}
def stream(): return {"train": (pair for pair in PAIRS)}
def triples(): return {"train": [(1.0, 2.0, 3.0)]}
def unseeded(): return {"train": Unseeded()}
def ragged(): return {"train": Ragged()}
def padded(): return {"train": Padded()}
def padded_split(): return {"train": random_split(Padded(), [15, 5])[0]}
def split(): return dict(zip(["train", "val"], random_split(PAIRS, [15, 5])))
def named(): return {"train": [({"x": np.ones(1)}, 0.0)] * 20}
def last(start): return {"train": Subset(PAIRS, range(start, start + 15))}
"""


@pytest.fixture(autouse=True)
def users_code(lab):
    lab.write("mine.py", CODE)


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("bare", "dict of data sets"),
        ("misnamed", "Did you mean val?"),
        ("empty", "is empty"),
        ("stream", "the train split is generator"),
        ("triples", "pair (input, target)"),
        ("ragged", "collate_fn"),
        ("ragged hardware.workers=1", "collate_fn"),
    ],
)
def test_data_of_the_wrong_form_is_explained(lab, target, expected):
    assert expected in lab.refused("run", toys.IDS, f"data._target_=mine.{target}")


@pytest.mark.parametrize("target", ["padded", "padded_split", "named"])
def test_own_collation_and_dict_inputs(lab, target):
    assert lab.train(toys.IDS, f"data._target_=mine.{target}").state == ("finished", 20)


def test_a_random_split_does_not_depend_on_the_seed(lab):
    runs = [lab.train(toys.IDS, f"data._target_=mine.split seed={n}", into=n) for n in (0, 1)]
    assert len({run.result["data_fingerprint"] for run in runs}) == 1


def test_randomness_that_cannot_be_seeded_is_pointed_out_and_keeps_its_id(lab):
    first, second = (lab.plan(toys.IDS, "data._target_=mine.unseeded") for _ in range(2))
    assert first["run_id"] == second["run_id"]
    assert "cannot be repeated" in first["notes"][0]


def test_a_subset_may_count_from_the_end(lab):
    command = f"{toys.IDS} data._target_=mine.last"
    runs = [lab.train(command, f"+data.start={start}", into=f"from{start}") for start in (-15, 5)]
    assert runs[0].series("train/loss") == runs[1].series("train/loss")
