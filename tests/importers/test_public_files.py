"""Twenty public files, against values that a model worked out from each trainer's rules."""

import json
from dataclasses import replace

import pytest

from evenstep.config.fields import Duration
from evenstep.importers.conversion import import_file
from tests.support.importing import SHARED, SMALL, needs_shared, setting

pytestmark = needs_shared

FILES = [
    pytest.param(listing.parent / name, expected, id=name)
    for listing in sorted(SHARED.glob("configs/*/expected.json"))
    for name, expected in json.loads(listing.read_text()).items()
]
SAME = {
    "bias_correction": "optimizer.bias_correction",
    "weight_decay": "optimizer.weight_decay",
    "betas": "optimizer.betas",
    "optimizer": "optimizer",
    "layer_decay": "optimizer.layer_decay",
    "warmup_start_lr": "scheduler.start_lr",
}
LENGTHS = {
    "warmup": "scheduler.warmup",
    "duration": "train.duration",
    "save_interval": "checkpoint.every",
    "eval_interval": "eval.every",
}


def as_duration(length):
    if length["unit"] == "ratio":
        return Duration.parse(f"{length['value'] * 100:g}%")
    return Duration.parse(f"{length['value']}{length['unit']}")


@pytest.mark.parametrize(("file", "expected"), FILES)
def test_it_imports_to_the_expected_values(file, expected):
    result = import_file(file)
    config, expected = result.config, dict(expected)
    assert result.trainer == file.parent.name
    for name, key in SAME.items():
        assert expected.get(name) in (None, setting(config, key)), name
    assert expected["eps"] in (None, setting(config, "optimizer.eps"))
    assert config["optimizer"]["lr"] == (expected["peak_lr"] or "???")
    assert config["train"]["batch_size"] == (expected["global_batch"] or "???")
    assert config["train"]["clip_norm"] == expected["clip_norm"]
    assert config["hardware"]["micro_batch_size"] == expected["micro_batch"]
    assert config["precision"]["name"] == (expected["precision"] or "fp32")
    devices, parallel = config["hardware"]["devices"] or 1, config["parallel"]
    assert devices == expected["devices"]
    assert devices == expected["data_parallel"] * parallel["tensor"] * parallel["pipeline"]
    assert any("--devices" in text for text in result.assumptions) == expected["devices_assumed"]
    assert str(config["train"]["epoch_length"]) == str(expected.get("steps_per_epoch"))
    assert str(config["scheduler"].get("hold")) == str(expected.get("plateau_steps"))
    for name, key in LENGTHS.items():
        if expected[name]:
            assert Duration.parse(setting(config, key)) == as_duration(expected[name]), name
        else:
            assert str(setting(config, key)) in ("None", "0", "???"), name
    assert_schedule(config, expected)


def assert_schedule(config, expected):
    scheduler = config["scheduler"]
    shape = (expected["schedule"] or "constant").replace("piecewise_linear", "phases")
    assert scheduler["name"] == shape
    last = scheduler["phases"][-1] if shape == "phases" else scheduler
    assert expected["final_lr"] in (None, last.get("end_lr", config["optimizer"]["lr"]))
    if shape == "phases":
        steps = int(scheduler["warmup"]) + sum(int(p["duration"]) for p in scheduler["phases"])
    else:
        steps = scheduler.get("horizon")
    assert str(steps) == str(expected.get("schedule_steps"))
    if batches := expected.get("eval_batches"):
        assert config["eval"]["max_samples"] == batches * expected["global_batch"]


@pytest.mark.parametrize(("file", "expected"), FILES)
def test_it_imports_alike_as_windows_editors_save_it(tmp_path, file, expected):
    text, copy = file.read_text(encoding="utf-8").replace("\n", "\r\n"), tmp_path / file.name
    original = replace(import_file(file), path=copy)
    for encoding in ("utf-8-sig", "utf-16"):
        copy.write_bytes(text.encode(encoding))
        assert import_file(copy) == original


@pytest.mark.parametrize(("file", "expected"), FILES)
def test_it_trains_with_a_small_model(lab, file, expected):
    report = lab.evenstep("import", file, "--out conf/experiment/theirs.yaml --json").json
    left_to_python = {"train.batch_size": 8, "optimizer.lr": 0.01}
    given = [f"{key}={value}" for key, value in left_to_python.items() if key in report["required"]]
    given += ["hub.repo=null hub.push=end"] * bool(report["config"]["hub"]["repo"])
    run = lab.train("+experiment=theirs train.duration=3 log.tensorboard=false", SMALL, *given)
    assert run.state == ("finished", 3)
    for section in ("scheduler", "precision", "checkpoint", "eval"):
        assert run.config[section] == report["config"][section]
    assert run.config["optimizer"] == report["config"]["optimizer"] | {
        "lr": expected["peak_lr"] or 0.01
    }
