import pytest

from evenstep.config.settings import GROUPS, validate
from evenstep.errors import UsageError
from tests.support.settings import make_settings


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"optimizer__lrr": 1}, ["optimizer.lrr=1", "Did you mean optimizer.lr?"]),
        ({"optimizer__momentum": 0.9}, ["optimizer.momentum=0.9", "adamw", "sgd"]),
        ({"lr": 0.1}, ["lr=0.1", "optimizer.lr"]),
        ({"train__epochs": 3}, ["train.epochs=3", "train.duration"]),
        ({"optimizer__lr": float("nan")}, ["optimizer.lr=NaN", "finite"]),
        ({"optimizer__lr": -1}, ["optimizer.lr=-1", "0"]),
        ({"optimizer__lr": "fast"}, ["optimizer.lr=fast", "number"]),
        ({"optimizer__betas": [0.9]}, ["optimizer.betas=[0.9]", "two values"]),
        ({"optimizer__betas": [0.9, 1.5]}, ["optimizer.betas.1=1.5", "less than 1"]),
        ({"optimizer__groups": [{"match": "a", "bettas": 1}]}, ["groups.0.bettas", "betas?"]),
        ({"optimizer__groups": [{"match": "a", "eps": -1}]}, ["groups.0", "eps"]),
        ({"optimizer": {"name": "sgd", "nesterov": True}}, ["nesterov=true", "momentum"]),
        ({"optimizer": {"name": "adamm"}}, ["adamm", "Did you mean adam"]),
        ({"train__batch_size": True}, ["train.batch_size=true", "number"]),
        ({"train__batch_size": 1.5}, ["train.batch_size=1.5", "whole number"]),
        ({"train__batch_size": 0}, ["train.batch_size=0", "1"]),
        ({"train__duration": "2h"}, ["train.duration=2h", "stop_after"]),
        ({"train__duration": "50%"}, ["train.duration=50%", "3epochs"]),
        ({"train__duration": 0}, ["train.duration=0", "more than 0"]),
        ({"train__remainder": "pad"}, ["train.remainder=pad", "'keep'"]),
        ({"train__clip_norm_type": 0}, ["train.clip_norm_type=0", "inf"]),
        ({"train": {}}, ["train.batch_size is missing", "train.duration is missing"]),
        ({"train": 5}, ["train=5", "section"]),
        ({"model": None}, ["model is missing", "mlp"]),
        ({"model": {"name": "gpt", "width": 10}}, ["model.width=10", "12"]),
        ({"seed": -1}, ["seed=-1"]),
        ({"name": "../up"}, ["name=../up", "root"]),
        ({"eval__every": "5min"}, ["eval.every=5min", "wall time"]),
        ({"eval__patience": 3}, ["eval.patience=3", "eval.every"]),
        ({"eval__min_delta": 0.1}, ["eval.min_delta=0.1", "eval.patience"]),
        ({"eval__metric": "accuracy"}, ["eval.metric=accuracy", "val/accuracy"]),
        ({"init__load": "all"}, ["init.load", "init.path"]),
        ({"init": {"path": "x", "load": ["weights"]}}, ["init.load", "model,optimizer"]),
        ({"scheduler__warmup": 0.1}, ["scheduler.warmup=0.1", "10%"]),
        ({"scheduler__start_lr": 1e-5}, ["scheduler.start_lr=1e-05", "scheduler.warmup"]),
        ({"scheduler": {"name": "linear", "end_lr": 1}}, ["end_lr=1.0", "optimizer.lr=0.001"]),
        ({"scheduler": {"name": "plateau"}}, ["scheduler=plateau", "eval.every"]),
        ({"scheduler": {"name": "phases", "phases": [{}, {}]}}, ["phases.0.duration", "last"]),
        ({"precision__loss_scale": 8}, ["precision.loss_scale=8", "fp16"]),
        (
            {"precision": {"name": "fp16", "loss_scale": 8, "growth_interval": 5}},
            ["growth_interval=5", "dynamic"],
        ),
        ({"precision": {"name": "fp16_weights", "master_weights": False}}, ["eps=1e-08", "1e-4"]),
    ],
)
def test_a_mistake_is_named_with_its_value_and_a_fix(changes, expected):
    with pytest.raises(UsageError) as error:
        make_settings(**changes)
    assert all(part in str(error.value) for part in expected), error.value


@pytest.mark.parametrize(
    ("group", "kind"),
    [(g, k) for g, kinds in GROUPS.items() for k in kinds if k not in ("custom", "phases")],
)
def test_stored_settings_read_back_unchanged(group, kind):
    names = GROUPS[group][kind].model_fields.items()
    required = {name: "x" for name, field in names if field.is_required()}
    settings = make_settings(**{group: required | {"name": kind}}, eval__every="1.5 Epochs")
    assert validate(settings.stored()) == settings


def test_a_target_may_have_an_argument_called_name():
    model = make_settings(model={"_target_": "a.B", "name": "mlp"}).model
    assert model.arguments == {"name": "mlp"}
