"""Any layout takes the step that a plain torch loop takes."""

import pytest
import torch

from tests.support import toys
from tests.support.oracle import plain_loop, plain_metrics, with_decay_on_matrices

EXACT = f"{toys.SEQUENCES} precision=fp64 train.shuffle=false optimizer=sgd"


def close(expected):
    return pytest.approx(expected, rel=1e-10, abs=1e-12)


@pytest.mark.parametrize(
    ("devices", "micro"), [(1, 12), (1, 4), (1, 1), (2, 6), (2, 2), (3, 4), (3, 2), (3, 1)]
)
def test_loss_norm_weights_and_metrics_match_a_plain_loop(lab, devices, micro):
    """37 samples leave a last batch of one, so that some ranks have nothing to do."""
    run = lab.train(
        EXACT,
        "optimizer.lr=0.3 optimizer.momentum=0.9 optimizer.weight_decay=0.1 train.clip_norm=1",
        "scheduler.warmup=40% scheduler.start_lr=0.1",
        f"hardware.devices={devices} hardware.micro_batch_size={micro}",
    )
    model, _, losses, norms = plain_loop(
        lambda model: torch.optim.SGD(with_decay_on_matrices(model, 0.1), momentum=0.9),
        clip=1,
        rate=lambda step: min(0.3, 0.1 + 0.2 * step / 4),
    )
    assert min(norms) < 1 < max(norms)
    assert run.series("train/loss") == close(losses)
    assert run.series("train/grad_norm") == close(norms)
    torch.testing.assert_close(run.weights, model.state_dict(), rtol=0, atol=1e-10)
    expected = plain_metrics(model, "val") | plain_metrics(model, "test")
    assert {key: run.result["metrics"][key] for key in expected} == close(expected)


@pytest.mark.parametrize("order", ["1", "3", "inf"])
def test_clipping_by_other_norms(lab, order):
    run = lab.train(EXACT, f"train.clip_norm=0.1 train.clip_norm_type={order} hardware.devices=2")
    _, _, losses, norms = plain_loop(
        lambda model: torch.optim.SGD(model.parameters(), 0.1), clip=0.1, order=float(order)
    )
    assert run.series("train/loss") == close(losses)
    assert run.series("train/grad_norm") == close(norms)


def test_shuffled_and_augmented_batches_are_the_same_on_any_layout(lab):
    common = "+experiment=digits precision=fp64 train.duration=8 train.batch_size=6 log.every=1"
    common += f" optimizer=sgd data=custom data._target_={toys.PREFIX}.augmented"
    single = lab.train(common)
    spread = lab.train(common, "hardware.devices=3 hardware.workers=2", into="spread")
    for key in ("train/loss", "train/grad_norm", "val/loss"):
        assert spread.series(key) == close(single.series(key))


@pytest.mark.parametrize("layout", ["hardware.micro_batch_size=1", "hardware.devices=2"])
@pytest.mark.parametrize(("counts", "loss"), [((10, 100), 210 / 110), ((0, 100), 2), ((0, 0), 0)])
def test_micro_batches_weigh_by_their_targets(lab, layout, counts, loss):
    """With two classes and target 0, the logit -log(e^l - 1) gives the loss l."""
    logits = torch.zeros(2, 100, 2, dtype=torch.float64)
    logits[..., 0] = -torch.tensor([[1.0], [2.0]], dtype=torch.float64).expm1().log()
    targets = torch.where(torch.arange(100) < torch.tensor(counts)[:, None], 0, -100)
    torch.save({"train": (logits, targets)}, lab.path / "data.pt")
    run = lab.train(toys.GIVEN, "train.batch_size=2 precision=fp64", layout)
    assert run.state == ("finished", 1)
    assert run.series("train/loss") == close([loss])


def test_a_batch_larger_than_the_data_takes_all_of_it(lab):
    run = lab.train(
        toys.IDS, "+data.train=6 train.batch_size=16 train.duration=3 hardware.devices=2"
    )
    assert run.series("samples") == [6, 12, 18]
    assert run.series("epoch") == [1, 2, 3]


@pytest.mark.parametrize(("size", "accuracy"), [(5, 4 / 5), (1, 0), (31, 30 / 31), (33, 32 / 33)])
def test_evaluation_counts_each_item_once(lab, size, accuracy):
    logits, targets = torch.tensor([[1.0, 0.0]] * size), torch.zeros(size, dtype=torch.long)
    targets[0] = 1
    torch.save({"train": (logits, targets), "val": (logits, targets)}, lab.path / "data.pt")
    run = lab.train(toys.GIVEN, "train.batch_size=16 hardware.devices=2")
    assert (run.series("val/count"), run.series("val/accuracy")) == ([size], [accuracy])


def test_evaluation_can_stop_after_some_samples(lab):
    command = f"{toys.IDS} train.duration=1 precision=fp64"
    capped = lab.train(command, "eval.max_samples=7 hardware.devices=2")
    assert capped.series("val/count") == [7]
    assert capped.series("val/loss") == close(
        lab.train(command, "+data.val=7", into="7").series("val/loss")
    )


def test_evaluation_has_its_own_micro_batch(lab):
    """The toy fails on its fourth evaluation batch, which only batches of 8 out of 32 reach."""
    command, env = f"{toys.IDS} +data.val=32 train.duration=1", {"FAULT": "raise:eval:4:0"}
    run = lab.train(command, "hardware.devices=2 hardware.eval_micro_batch_size=8", env=env)
    assert run.series("val/count") == [32]
    lab.train(command, "hardware.eval_micro_batch_size=8", into="one", env=env, code=1)


def test_batch_statistics_in_evaluation_are_those_that_are_saved(lab):
    run = lab.train(toys.NOISY, "+model.batch_norm=true hardware.devices=2 precision=fp64")
    assert lab.evenstep("eval run --json").json["val/loss"] == close(run.series("val/loss")[-1])
