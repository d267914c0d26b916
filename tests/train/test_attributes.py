"""All that a model, a task or a loss keeps is saved, and lazy modules work."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from evenstep.protocols import MicroBatch
from evenstep.tasks.base import Task
from evenstep.train.lazy import materialize
from tests.support import stateful

HOME = "tests.support.stateful"
BASE = (
    f"data=custom data._target_={HOME}.points task=regression train.batch_size=8 train.duration=6 "
    "train.shuffle=false optimizer=sgd optimizer.lr=0.05 scheduler=constant log.every=1 "
    f"eval.every=2 model=custom model._target_={HOME}."
)
ANNEALED = f"{BASE}Plain +callbacks.annealing._target_={HOME}.Annealing"


def with_loss(name):
    return f"task=custom task._target_={HOME}.{name}"


def saved(run):
    return load_file(run.path / "attributes.safetensors")


def evaluated(lab, *arguments):
    return lab.evenstep("eval", *arguments, "--json").json


def predicted_loss(lab, run):
    inputs, targets = stateful.points()["test"].tensors
    np.save(lab.path / "inputs.npy", inputs.numpy())
    rows = lab.evenstep("predict", run, "inputs.npy", "--json").json
    outputs = torch.tensor([row["prediction"] for row in rows])
    return float((outputs.flatten() - targets.flatten()).square().mean())


def test_state_of_every_kind_follows_a_plain_loop_through_a_resume(lab):
    command = f"{BASE}Hoarder {with_loss('Normalised')}"
    lab.train(command, "train.stop_after=3")
    run = lab.train(command)
    run.assert_identical_to(lab.train(command, into="unbroken"))

    torch.manual_seed(run.config["seed"])
    model, loss, losses = stateful.Hoarder(), stateful.Normalised(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.05, run.config["optimizer"]["momentum"])
    for step in range(6):
        inputs, targets = stateful.points()["train"][step % 4 * 8 : step % 4 * 8 + 8]
        losses.append(loss(model(inputs), targets))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert run.series("train/loss") == pytest.approx([x.item() for x in losses], rel=1e-5)
    assert run.weights["bank"].shape == (7, 8)
    assert max(tensor.numel() for tensor in saved(run).values() if tensor.is_floating_point()) < 100

    assert evaluated(lab, "run")["test/loss"] == run.series("test/loss")[-1]
    assert "strict=False" in lab.evenstep("export", "run", "exported").text
    assert saved(lab.run("exported")).keys() == saved(run).keys()
    inputs, targets = stateful.points()["test"].tensors
    expected = nn.functional.mse_loss(model(inputs), targets).item()
    assert predicted_loss(lab, "run") == pytest.approx(expected, 1e-4)


def test_a_buffer_that_a_loss_makes_is_resumed(lab):
    command = f"{BASE}Plain {with_loss('Centred')}"
    lab.train(command, "train.stop_after=3")
    (run := lab.train(command)).assert_identical_to(lab.train(command, into="unbroken"))
    assert evaluated(lab, "run")["test/loss"] == run.series("test/loss")[-1]


def test_what_a_callback_has_switched_survives_a_change_of_layout(lab):
    command = f"{ANNEALED} precision=fp64 optimizer.lr=0.001"
    lab.train(command, "train.stop_after=3 hardware.devices=2 parallel=fsdp")
    run, unbroken = lab.train(command), lab.train(command, into="unbroken")
    assert run.series("train/loss") == pytest.approx(unbroken.series("train/loss"), rel=1e-12)
    run.assert_weights_match(unbroken, tolerance=1e-12)
    assert "flags/model.dropout" in saved(run)


def test_the_best_weights_come_with_their_attributes(lab):
    run = lab.train(ANNEALED, "eval.patience=2 optimizer.lr=0.001")
    assert (run.result["weights_step"], run.state[1]) == (2, 6)
    # The temperature is 1 at the best step, as it was built, and 16 at the last.
    assert run.series("test/loss") == [pytest.approx(predicted_loss(lab, "run"), 1e-5)]
    last = evaluated(lab, "run/checkpoints/step-6")
    assert last["val/loss"] == run.series("val/loss")[-1]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("iterator", "The model's body.stream is a range_iterator"),
        ("function", "The model's activation is a builtin_function_or_method"),
        ("layer", "The model's late is a Linear"),
    ],
)
def test_what_changes_and_cannot_be_saved_is_refused_at_the_first_step(lab, fault, expected):
    assert expected in lab.refused("run", f"{BASE}Plain +model.fault={fault} run_dir=run")


def test_what_becomes_unsaveable_later_fails_no_save_and_no_resume(lab):
    command = f"{BASE}Plain +model.fault=iterator +model.at=2"
    lab.train(command, "train.stop_after=4")
    assert "body.stream is a range_iterator, which cannot be saved" in lab.last.text
    assert lab.train(command).state == ("finished", 6)


def test_a_lazy_model_starts_as_in_a_script_and_works_everywhere(lab):
    command = f"{BASE}Lazy precision=fp64"
    run = lab.train(command, "checkpoint.at_start=true")
    torch.manual_seed(run.config["seed"])
    (model := stateful.Lazy())(torch.zeros(1, 4))
    first = load_file(run.path / "checkpoints/step-0/model.safetensors")
    torch.testing.assert_close(first, model.double().state_dict(), rtol=0, atol=0)
    assert not (run.path / "attributes.safetensors").exists()

    sharded = lab.train(command, "hardware.devices=2 parallel=fsdp", into="sharded")
    sharded.assert_weights_match(run, tolerance=1e-12)
    assert "121" in lab.evenstep("plan", command, "--memory").text
    assert evaluated(lab, "run")["test/loss"] == run.series("test/loss")[-1]
    assert predicted_loss(lab, "run") == pytest.approx(run.series("test/loss")[-1], 1e-5)


def test_a_lazy_task_is_trained_and_resumed(lab):
    command = f"{BASE}Lazy {with_loss('Projecting')}"
    lab.train(command, "train.stop_after=3")
    lab.train(command).assert_identical_to(lab.train(command, into="unbroken"))


def test_a_lazy_layer_that_is_never_used_is_refused(lab):
    assert "spare.weight" in lab.refused("run", f"{BASE}Lazy +model.unused=true run_dir=run")


def test_sizing_lazy_layers_leaves_no_trace():
    class Auxiliary(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.head, self.calls = nn.LazyBatchNorm1d(), nn.LazyLinear(2), 0

        def forward(self, inputs):
            self.calls += 1
            return self.head(self.norm(inputs)) if self.training else inputs

    model = Auxiliary()
    materialize(model, Task(), lambda count: MicroBatch((torch.rand(count, 3), None), count))
    assert (model.calls, model.head.in_features, model.norm.num_batches_tracked) == (0, 3, 0)
    assert model.training
    assert not model.norm.running_mean.any()
