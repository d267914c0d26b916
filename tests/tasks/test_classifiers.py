"""Class weights, soft, binary and multi-label targets, AUC and per-class scores."""

import csv
import io
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight
from torch.nn import functional

from evenstep.config.identity import settings_id
from evenstep.config.user_code import targets_of
from evenstep.tasks.classification import roc_auc
from tests.support import toys
from tests.support.settings import make_settings

SIZE = 26
LINEAR = (
    f"model=linear data=custom data._target_={toys.PREFIX}.given precision=fp64 optimizer=sgd "
    "optimizer.lr=0.5 train.shuffle=false train.batch_size=12 train.duration=4 log.every=1"
)
STILL = f"{toys.GIVEN} train.batch_size=6 optimizer.lr=0 precision=fp64"


def draw(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def save(lab, inputs, targets):
    torch.save({"train": (inputs, targets), "val": (inputs, targets)}, lab.path / "data.pt")


CLASSES = torch.tensor([0, 0, 1, 0, 2, 0, 1] * 4)[:SIZE]
SOME_IGNORED = CLASSES.masked_fill(torch.arange(SIZE) % 5 == 3, -100)
KEPT = SOME_IGNORED[SOME_IGNORED >= 0].numpy()
BALANCED = torch.from_numpy(compute_class_weight("balanced", classes=np.arange(3), y=KEPT))
LABELS = (draw(SIZE, 3, seed=1) > 0.5).long()
WEIGHTS = torch.tensor([1.0, 5.0, 0.5], dtype=torch.float64)


def cross_entropy(**options):
    return lambda output, target, training: functional.cross_entropy(
        output, target, **options, label_smoothing=0.1 * training
    )


def binary(weight):
    return lambda output, target, training: functional.binary_cross_entropy_with_logits(
        output.view(target.shape), target.double(), pos_weight=weight
    )


@pytest.mark.parametrize(
    ("task", "targets", "outputs", "loss"),
    [
        (
            "task.class_weights=balanced task.label_smoothing=0.1 hardware.devices=3",
            SOME_IGNORED,
            3,
            cross_entropy(weight=BALANCED),
        ),
        (
            "task.class_weights=[1,5,0.5] task.label_smoothing=0.1",
            draw(SIZE, 3, seed=1).softmax(1),
            3,
            cross_entropy(weight=WEIGHTS),
        ),
        ("task=binary task.pos_weight=5", LABELS[:, 0].bool(), 1, binary(WEIGHTS[1])),
        (
            "task=multilabel task.pos_weight=balanced hardware.devices=2 parallel=fsdp",
            LABELS,
            3,
            binary((1 - LABELS).sum(0).double() / LABELS.sum(0)),
        ),
    ],
    ids=["weights", "soft", "binary", "multilabel"],
)
def test_training_matches_a_plain_loop(lab, task, targets, outputs, loss):
    save(lab, inputs := draw(SIZE, 4), targets)
    run = lab.train(LINEAR, task, "hardware.micro_batch_size=2")
    torch.manual_seed(0)
    model, losses = torch.nn.Linear(4, outputs).double(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for x, y in (list(zip(inputs.split(12), targets.split(12), strict=True)) * 2)[:4]:
        optimizer.zero_grad()
        losses.append(loss(model(x), y, training=True))
        losses[-1].backward()
        optimizer.step()
    assert run.series("train/loss") == pytest.approx([x.item() for x in losses], rel=1e-10)
    torch.testing.assert_close(run.weights, model.state_dict(), rtol=0, atol=1e-10)
    final = loss(model(inputs), targets, training=False).item()
    assert run.series("val/loss") == pytest.approx([final], rel=1e-10)


@given(st.lists(st.tuples(st.integers(-3, 3), st.booleans()), min_size=1, max_size=30))
def test_auc_with_many_ties(pairs):
    scores, is_positive = map(torch.tensor, zip(*pairs, strict=True))
    found = roc_auc(scores.double(), is_positive).item()
    if len(is_positive.unique()) == 2:
        assert found == pytest.approx(metrics.roc_auc_score(is_positive, scores), abs=1e-14)
    else:
        assert math.isnan(found)


def assert_scores(found, actual, predicted, scores):
    """`actual` and `predicted` have a column for each class."""
    columns = metrics.precision_recall_fscore_support(actual, predicted, zero_division=0)[:3]
    expected = dict(zip(("precision", "recall", "f1"), columns, strict=True))
    expected["auc"] = metrics.roc_auc_score(actual, scores, average=None)
    for name, values in expected.items():
        assert [found[f"val/{name}/{k}"] for k in range(3)] == pytest.approx(values, abs=1e-12)
    assert found["val/f1"] == pytest.approx(expected["f1"].mean(), abs=1e-12)


def test_the_scores_of_classes_against_scikit_learn(lab):
    save(lab, logits := draw(SIZE, 3).round(), SOME_IGNORED)
    run = lab.train(
        STILL,
        "task.auc=true task.per_class=true eval.metric=val/recall/2",
        "hardware.devices=3 hardware.eval_micro_batch_size=2",
    )
    scores, found = logits[SOME_IGNORED >= 0].softmax(1), run.result["metrics"]
    assert_scores(found, np.eye(3)[KEPT], np.eye(3)[scores.argmax(1)], scores)
    expected = metrics.roc_auc_score(KEPT, scores, multi_class="ovr")
    assert found["val/auc"] == pytest.approx(expected, abs=1e-12)
    assert run.result["best"]["value"] == found["val/recall/2"]
    again = lab.evenstep("eval run hardware.eval_micro_batch_size=7 --json").json
    assert again["val/auc"] == found["val/auc"]


def test_the_scores_of_labels_against_scikit_learn(lab):
    save(lab, logits := draw(SIZE, 3).round(), LABELS)
    found = lab.train(STILL, "task=multilabel task.per_class=true").result["metrics"]
    assert_scores(found, LABELS, logits > 0, logits)
    assert found["val/auc"] == pytest.approx(metrics.roc_auc_score(LABELS, logits), abs=1e-12)
    assert found["val/accuracy"] == pytest.approx(1 - metrics.hamming_loss(LABELS, logits > 0))


def test_binary_scores_leave_out_what_is_ignored(lab):
    targets, kept = LABELS[:, 0].masked_fill(SOME_IGNORED < 0, -100), SOME_IGNORED >= 0
    save(lab, logits := draw(SIZE).round(), targets)
    own = f"task.metrics.close={toys.PREFIX}.is_close"
    found = lab.train(STILL, "task=binary hardware.devices=2", own).result["metrics"]
    logits, targets = logits[kept], targets[kept]
    for name in ("accuracy", "precision", "recall", "f1"):
        expected = getattr(metrics, f"{name}_score")(targets, logits > 0)
        assert found[f"val/{name}"] == pytest.approx(expected)
    assert found["val/auc"] == pytest.approx(metrics.roc_auc_score(targets, logits), abs=1e-12)
    assert found["val/close"] == pytest.approx((logits == targets).double().mean().item())


def write_mail(lab):
    rows = [
        f"{x:.3f},{y:.3f},{'spam' if x > 0.5 else 'ham'},{int(x > 0)},{str(y > 0).lower()}"
        for x, y in draw(120, 2).tolist()
    ]
    lab.write("mail.csv", "\n".join(["x,y,kind,urgent,long", *rows]))
    return (
        "model=linear data=table data.path=mail.csv data.inputs=[x,y] data.holdout=30 "
        "train.batch_size=30 train.duration=60 optimizer.lr=0.2"
    )


def predictions(lab, run="run"):
    return list(csv.DictReader(io.StringIO(lab.evenstep("predict", run, "mail.csv").out)))


def test_a_table_with_two_classes_has_one_logit(lab):
    command = write_mail(lab), "task=binary data.target=kind eval.metric=val/auc eval.every=1"
    run = lab.train(*command, "task.pos_weight={spam:2}")
    assert "of which spam is the positive one" in lab.last.text
    assert run.weights["weight"].shape == (1, 2)
    assert run.result["best"]["value"] == max(run.series("val/auc")) > 0.99
    rows = predictions(lab)
    assert np.mean([row["prediction"] == row["kind"] for row in rows]) > 0.9
    assert all((float(row["probability"]) > 0.5) == (row["prediction"] == "spam") for row in rows)


def test_a_table_with_several_labels(lab):
    command = write_mail(lab), "task=multilabel data.target=[urgent,long] task.per_class=true"
    assert lab.train(*command).result["metrics"]["val/f1/long"] > 0.9
    rows = predictions(lab)
    assert np.mean([row["prediction_urgent"] == row["urgent"] for row in rows]) > 0.9
    assert all((float(r["probability_long"]) > 0.5) == int(r["prediction_long"]) for r in rows)


def test_weights_and_scores_go_by_the_names_of_classes(lab):
    command = write_mail(lab), "data.target=kind train.duration=3"
    named = lab.train(*command, "task.class_weights={spam:4} task.per_class=true", into="named")
    named.assert_weights_match(lab.train(*command, "task.class_weights=[1,4]"))
    assert {"val/recall/ham", "val/precision/spam"} <= named.result["metrics"].keys()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("data.target=kind task.class_weights={span:4}", "Did you mean spam?"),
        ("data.target=kind task.class_weights=[1,2,3]", "one weight for each of ham, spam"),
        ("data.target=kind task.class_weights=[1,-2]", "write balanced"),
        ("data.target=kind eval.metric=val/auc", "task.auc=true"),
        ("data.target=kind task.metrics.auc=3", "name a function"),
        ("data.target=[urgent,long] task=binary", "task=multilabel"),
        ("data.target=[urgent,y] data.inputs=x task=multilabel", "not 0, 1 or a probability"),
        ("data=digits task=binary", "A target is 2"),
    ],
)
def test_what_does_not_fit_is_refused_before_the_start(lab, arguments, expected):
    command = "+experiment=digits" if "digits" in arguments else write_mail(lab)
    assert expected in lab.refused("plan", command, arguments)


def test_quantities_are_not_taken_for_probabilities(lab):
    save(lab, draw(SIZE, 4), draw(SIZE, 3))
    assert "do not add up to 1" in lab.refused("plan", LINEAR)


def test_own_metrics_are_code_and_make_settings_the_run():
    metrics = {"a": "mine.f", "b": {"_target_": "other.Score", "k": 2}}
    plain, with_metrics = (
        make_settings(),
        make_settings(task={"name": "binary", "metrics": metrics}),
    )
    assert targets_of(with_metrics) - targets_of(plain) == {"mine.f", "other.Score"}
    assert settings_id(with_metrics) != settings_id(make_settings(task={"name": "binary"}))
