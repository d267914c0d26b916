import math

import pytest
import torch
from sklearn import metrics

from tests.support import toys
from tests.support.oracle import plain_loop, plain_metrics

CUSTOM = f"task=custom task._target_={toys.PREFIX}"


def save_pairs(lab, shape=(13,)):
    generator = torch.Generator().manual_seed(0)
    pair = tuple(2 * torch.randn(shape, dtype=torch.float64, generator=generator) for _ in "xy")
    torch.save({"train": pair, "val": pair}, lab.path / "data.pt")
    return pair


STILL = f"{toys.GIVEN} train.batch_size=4 optimizer.lr=0 precision=fp64 hardware.devices=2"


@pytest.mark.parametrize("loss", ["mse", "mae", "huber"])
def test_regression_against_scikit_learn(lab, loss):
    x, y = save_pairs(lab, (13, 3))
    found = lab.train(STILL, f"task=regression task.loss={loss}").result["metrics"]
    errors = (x - y).abs()
    expected = {
        "mse": metrics.mean_squared_error(y, x),
        "mae": metrics.mean_absolute_error(y, x),
        "huber": torch.where(errors < 1, errors**2 / 2, errors - 0.5).mean().item(),
    }
    assert found["val/loss"] == pytest.approx(expected[loss])
    assert found["val/mae"] == pytest.approx(expected["mae"])
    assert found["val/rmse"] == pytest.approx(math.sqrt(expected["mse"]))


def test_perplexity_is_that_of_the_whole_split(lab):
    found = lab.train(toys.SEQUENCES, "task=causal_lm hardware.micro_batch_size=2").result[
        "metrics"
    ]
    assert found["val/perplexity"] == pytest.approx(math.exp(found["val/loss"]))


def test_a_custom_class_with_a_sum_and_a_weight(lab):
    run = lab.train(
        toys.SEQUENCES,
        f"{CUSTOM}.MaskedTask +task.smoothing=0.2 eval.metric=val/hits eval.mode=max",
        "precision=fp64 train.shuffle=false optimizer=sgd hardware.devices=2",
    )
    model, _, losses, norms = plain_loop(
        lambda model: torch.optim.SGD(model.parameters(), 0.1), label_smoothing=0.2
    )
    assert run.series("train/loss") == pytest.approx(losses, rel=1e-10)
    assert run.series("train/grad_norm") == pytest.approx(norms, rel=1e-10)
    assert run.result["best"]["value"] == pytest.approx(plain_metrics(model, "val")["val/accuracy"])


def test_custom_functions_with_a_value_for_each_target(lab):
    x, y = save_pairs(lab)
    task = f"{CUSTOM}.squared_errors +task.power=3 +task.metrics.close={toys.PREFIX}.is_close"
    found = lab.train(STILL, task).result["metrics"]
    assert found["val/loss"] == pytest.approx(((x - y).abs() ** 3).mean().item())
    assert found["val/close"] == pytest.approx(((x - y).abs() < 0.5).sum().item() / 13)


def test_a_torch_loss_works_unreduced_and_is_refused_as_a_mean(lab):
    x, y = save_pairs(lab)
    command = f"{STILL} task=custom task._target_=torch.nn.L1Loss"
    assert "reduction=none" in lab.refused("run", command)
    found = lab.train(command, "+task.reduction=none").result["metrics"]
    assert found["val/loss"] == pytest.approx(metrics.mean_absolute_error(y, x))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (f"{toys.IDS} task=classification", "task=regression"),
        (f"{toys.SEQUENCES} task=regression", "[12, 6, 11]"),
        (f"{toys.SEQUENCES} {CUSTOM}.MaskedTask eval.metric=val/hit", "Did you mean val/hits?"),
        (f"{toys.SEQUENCES} {CUSTOM}.MaskedTask eval.metric=val/hits", "eval.mode"),
        (
            "+experiment=digits model=custom model._target_=torch.nn.Linear +model._args_=[64,3]",
            "between 0 and 2",
        ),
    ],
)
def test_a_task_that_does_not_fit_is_explained(lab, arguments, expected):
    assert expected in lab.refused("run", arguments)
