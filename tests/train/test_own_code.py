"""Models and losses that are unusual, but valid."""

import resource

import pytest

from tests.support import toys

CODE = """
from types import SimpleNamespace
import torch
from torch import nn
from tests.support.toys import Tagger

class Sliced(nn.Module):
    def __init__(self, dense):
        super().__init__()
        weight = torch.randn(64, 64).T[:10] / 8
        self.weight = nn.Parameter(weight.contiguous() if dense else weight)
    def forward(self, x): return x @ self.weight.T

class Boxed(Tagger):
    def forward(self, x): return SimpleNamespace(logits=super().forward(x))

def sparse():
    model = Tagger()
    model.embedding.sparse = True
    return model

def normed(frozen=False):
    return nn.Sequential(nn.BatchNorm1d(64).train(not frozen), nn.Linear(64, 10))

class Paired(nn.Linear):
    def __init__(self): super().__init__(64, 10)
    def forward(self, x): return super().forward(x), x

class Moody(nn.CrossEntropyLoss):
    def __init__(self): super().__init__(torch.ones(10), reduction="none")
    def forward(self, output, target):
        return super().forward(output[0], target) + 100 * self.training
"""
DIGITS = "+experiment=digits train.duration=25 log.every=1 model=custom model._target_=mine."
EXACT = f"{toys.SEQUENCES} precision=fp64 optimizer=sgd train.clip_norm=0.5"


@pytest.fixture(autouse=True)
def users_code(lab):
    lab.write("mine.py", CODE)


def test_a_parameter_that_is_a_slice_trains_like_a_dense_one(lab):
    sliced, dense = (lab.train(f"{DIGITS}Sliced +model.dense={d}", into=d) for d in (0, 1))
    sliced.assert_weights_match(dense, tolerance=1e-5)


@pytest.mark.parametrize("variant", ["Boxed hardware.devices=2", "sparse"])
def test_boxed_outputs_and_sparse_gradients_take_the_plain_step(lab, variant):
    run, plain = lab.train(EXACT, f"model._target_=mine.{variant}"), lab.train(EXACT, into="plain")
    assert run.series("train/grad_norm") == pytest.approx(plain.series("train/grad_norm"))
    run.assert_weights_match(plain, tolerance=1e-10)


def test_a_short_batch_leaves_batch_norm_no_lone_sample(lab):
    assert lab.train(f"{DIGITS}normed train.group_size=4").state == ("finished", 25)


def test_a_part_in_eval_mode_stays_so(lab):
    run = lab.train(f"{DIGITS}normed +model.frozen=true eval.every=5")
    assert run.weights["0.num_batches_tracked"] == 0


def test_a_loss_module_follows_precision_and_mode(lab):
    run = lab.train(f"{DIGITS}Paired task=custom task._target_=mine.Moody precision=fp64")
    assert run.series("val/loss")[-1] < 3 < 100 < run.series("train/loss")[-1]


def test_workers_with_much_accumulation_stay_within_the_limit_of_open_files(lab):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    command = "+experiment=digits train.batch_size=256 train.duration=3 hardware.micro_batch_size=1"
    run = lab.train(command, "hardware.workers=2", before=few_files)
    run.assert_identical_to(lab.train(command, into="alone"))
