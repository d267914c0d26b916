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
    assert found["val/r2"] == pytest.approx(metrics.r2_score(y, x))


def test_r2_of_one_target_and_of_a_constant_one(lab):
    x, y = save_pairs(lab)
    assert lab.train(STILL, "task=regression").series("val/r2") == pytest.approx(
        [metrics.r2_score(y, x)]
    )
    pair = x, torch.full_like(y, 0.1)
    torch.save({"train": pair, "val": pair}, lab.path / "data.pt")
    assert lab.train(STILL, "task=regression", into="constant").series("val/r2") == [0]


@pytest.mark.parametrize("classes", [2, 7])
def test_classification_against_scikit_learn(lab, classes):
    """Some targets are ignored, and of seven classes one never occurs and one is only predicted."""
    logits, _ = save_pairs(lab, (41, classes))
    logits[:, 6:] = -100
    targets = torch.arange(41) * 3 % min(classes, 5)
    targets[::10] = -100
    torch.save({"train": (logits, targets), "val": (logits, targets)}, lab.path / "data.pt")
    command = STILL, "task.top_k=[1,3] eval.metric=val/f1 hardware.devices=4"
    found = lab.train(*command).result["metrics"]
    scores, actual = logits[targets >= 0], targets[targets >= 0]
    top3 = metrics.top_k_accuracy_score(actual, scores, k=3, labels=range(7)) if classes > 2 else 1
    assert found["val/f1"] == pytest.approx(
        metrics.f1_score(actual, scores.argmax(1), average="macro")
    )
    assert found["val/accuracy"] == pytest.approx(metrics.accuracy_score(actual, scores.argmax(1)))
    assert (found["val/top1_accuracy"], found["val/top3_accuracy"]) == pytest.approx(
        (found["val/accuracy"], top3)
    )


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


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_torch_loss_works_unreduced_and_as_a_mean(lab, reduction):
    x, y = save_pairs(lab)
    command = f"{STILL} task=custom task._target_=torch.nn.L1Loss +task.reduction={reduction}"
    found = lab.train(command).result["metrics"]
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


def test_estimating_memory_leaves_the_tensors_of_a_loss_alone(lab):
    weight = "{_target_:torch.linspace,_args_:[1,2,10]}"
    command = (
        "+experiment=digits train.duration=3 precision=fp64 task=custom "
        f"task._target_=torch.nn.CrossEntropyLoss +task.reduction=none +task.weight={weight}"
    )
    estimated = lab.train(command, "hardware.micro_batch_size=auto", into="estimated")
    estimated.assert_identical_to(lab.train(command))
