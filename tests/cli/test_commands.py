import shutil
import sys

import pytest

from tests.support import toys
from tests.support.lab import REPOSITORY


def test_plan_gives_the_arithmetic_and_trains_nothing(lab):
    command = "+experiment=digits scheduler.warmup=10% hardware.nodes=4 hardware.devices=2"
    plan = lab.plan(command, "hardware=gpu hardware.micro_batch_size=4")
    assert plan == {
        "steps": 460,
        "steps_per_epoch": 23,
        "global_batch": 64,
        "micro_batch": 4,
        "accumulation": 2,
        "data_parallel": 8,
        "warmup_steps": 46,
        "run_id": plan["run_id"],
        "notes": [],
    }
    words = lab.evenstep("plan", command).out
    assert "1,437 samples × 20 epochs at batch 64 = 460 steps" in words
    assert "64 = micro-batch 8 × 8 devices × accumulation 1" in words
    assert list(lab.path.iterdir()) == []


def test_json_stays_clean_whatever_the_users_code_prints(lab):
    noisy = "import os\nfrom tests.support.toys import ids\nprint('hello')\nos.system('echo hi')"
    lab.write("mine.py", noisy)
    command = f"{toys.IDS} data._target_=mine.ids"
    assert lab.plan(command)["steps"] == 20
    lab.train(command)
    assert lab.evenstep("eval run --json").json["val/count"] == 10


def test_eval_needs_only_the_folder(lab):
    run = lab.train("+experiment=digits model.hidden=300 train.duration=20")
    expected = {key: value for key, value in run.result["metrics"].items() if "val/" in key}
    shutil.move(run.path, lab.path / "moved")
    assert lab.evenstep("eval moved --json").json == expected
    assert lab.evenstep("eval moved hardware.devices=3 --json").json == pytest.approx(expected)
    assert "val/accuracy" in lab.evenstep("eval moved").out


def test_eval_finds_the_users_code_from_another_folder(lab):
    lab.write("mine.py", "from tests.support.toys import Tagger")
    run = lab.train(toys.SEQUENCES, "model._target_=mine.Tagger")
    (lab.path / "elsewhere").mkdir()
    lab.path /= "elsewhere"
    assert lab.evenstep("eval ../run --json").json["test/loss"] == run.series("test/loss")[0]


def test_eval_of_a_paused_run_and_of_one_checkpoint(lab):
    run = lab.train(toys.SEQUENCES, "eval.every=2 checkpoint.every=2 train.stop_after=4")
    losses = [
        lab.evenstep("eval", path, "--json").json["val/loss"]
        for path in ("run/checkpoints/step-2", "run")
    ]
    assert losses == run.series("val/loss")


def test_eval_warns_of_other_data(lab):
    lab.train(toys.SEQUENCES)
    command = lab.evenstep("eval run data.val=5 --json")
    assert (command.json["val/count"], "not the same" in command.err) == (5, True)


def test_eval_mistakes(lab):
    lab.train(toys.IDS, "+data.val=0")
    assert "not a run folder" in lab.refused("eval nowhere")
    assert "no val or test split" in lab.refused("eval run")
    assert "--best" in lab.refused("eval run --best")
    assert "optimizer.lr" in lab.refused("eval run optimizer.lr=1")


def test_an_unknown_command(lab):
    assert "Did you mean plan?" in lab.refused("plna")
    assert "evenstep run +experiment=digits" in lab.refused("+experiment=digits")


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("--help", 0),
        ("+experiment=digits optimizer.lrr=1", 2),
        ("+experiment=digits hardware.micro_batch_size=15", 2),
    ],
)
def test_help_and_bad_settings_come_before_any_heavy_import(lab, arguments, code):
    finished = lab.execute(
        [sys.executable], "-X importtime", [REPOSITORY / "run.py"], arguments, code=code
    )
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "evenstep.cli" in imported
    assert not imported & {"torch", "numpy", "wandb", "rich"}
