"""Models and data that would train on something else than their author meant."""

import pytest

from tests.support import toys

MODELS = """
import torch
from tests.support import toys

class LightningModule(torch.nn.Module):
    pass

class Lit(LightningModule, toys.Tagger):
    pass

class Steps(toys.Tagger):
    def training_step(self, batch): ...

def made():
    return Lit()

class Ported(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Lit()
    def forward(self, input_ids, attention_mask=None):
        return self.inner(input_ids)
"""
DATA = """
import torch

def load(shift=0, masked=False, as_dict=False, constant=0, changed=0):
    ids = torch.randint(11, (20, 7))
    ids[:constant] = 3
    inputs, targets = ids[:, :6], ids[:, shift : shift + 6].clone()
    targets[20 - changed :, 0] = (inputs[20 - changed :, 0] + 1) % 11
    if masked:
        targets[0], targets[:, :2] = -100, -100
    if as_dict:
        inputs = [{"attention_mask": torch.ones_like(x), "input_ids": x} for x in inputs]
    return {"train": list(zip(inputs, targets))}
"""
MINE = f"{toys.SEQUENCES} data._target_=texts.load model._target_=nets.Ported train.duration=2"


@pytest.fixture(autouse=True)
def files(lab):
    lab.write("nets.py", MODELS)
    lab.write("texts.py", DATA)


@pytest.mark.parametrize("name", ["Lit", "made", "Steps"])
def test_a_model_for_another_trainer_is_refused_with_the_way_to_port_it(lab, name):
    message = lab.refused("run", toys.SEQUENCES, f"model._target_=nets.{name}")
    assert "training_step" in message
    assert "task=custom" in message


@pytest.mark.parametrize(
    "arguments", ["task=causal_lm", "", "task=causal_lm +data.masked=true +data.as_dict=true"]
)
def test_targets_that_equal_the_inputs_are_refused(lab, arguments):
    assert "learn to copy" in lab.refused("run", MINE, arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        "task=causal_lm +data.shift=1 +data.constant=20",
        "task=causal_lm +data.shift=1 +data.masked=true +data.as_dict=true",
        "+data.changed=1",
        f"task=custom task._target_={toys.PREFIX}.MaskedTask",
    ],
)
def test_targets_that_only_look_like_the_inputs_are_accepted(lab, arguments):
    assert lab.train(MINE, arguments).state == ("finished", 2)


@pytest.mark.parametrize("name", ["Lit", "made"])
def test_a_run_that_was_begun_before_these_refusals_goes_on(lab, name):
    def without_objections():
        from evenstep import models
        from evenstep.train import experiment, run

        experiment.token_objections = lambda *_: iter(())
        models.foreign_objections = run.foreign_objections = lambda *_: iter(())

    command = f"{MINE} model._target_=nets.{name}"
    lab.train(command, "train.stop_after=1", before=without_objections)
    assert lab.train(command).state == ("finished", 2)
