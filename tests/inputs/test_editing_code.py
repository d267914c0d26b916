"""Runs with the same settings and other code: what is said, kept and compared."""

import csv
import shutil

import numpy as np
import pytest

import evenstep
from scripts.store_runs import STORED
from tests.inputs.test_changed_inputs import MODEL, on_demand, write_code

NET = "class Own(Plain):\n    def forward(self, x): return super().forward(x) * {}\n"
PLOT = "def plot(): pass\n"
COMMAND = f"{MODEL} train.duration=6 log.every=1"


def summary(lab, *flags):
    lab.last = lab.evenstep("report --no-figures", *flags)
    return list(csv.DictReader((lab.path / "report/summary.csv").read_text().splitlines()))


def superseded(lab):
    return {row["run_dir"] for row in lab.status() if row["superseded_by"]}


@pytest.fixture
def paused(lab):
    write_code(lab, NET.format(1))
    lab.evenstep("run", COMMAND, "train.stop_after=3")
    write_code(lab, NET.format(1) + PLOT)
    return lab.runs()[0]


def test_an_edit_is_named_and_one_setting_goes_on_with_it(lab, paused):
    said = lab.evenstep("run", COMMAND, "train.stop_after=1").text
    for part in (paused.path.name, "is paused at step 3", "own.py has changed (plot added)"):
        assert part in said
    assert "accept_edits=true" in said
    (abandoned,) = (run for run in lab.runs() if run.path != paused.path)

    lab.evenstep("run", COMMAND, "accept_edits=true train.stop_after=1")
    lab.evenstep("run", COMMAND)
    legs = paused.result["legs"]
    assert [(leg["first_step"], leg["edits"]) for leg in legs] == [
        (0, []),
        (3, ["own.py has changed (plot added)"]),
        (4, []),
    ]
    assert legs[0]["code_fingerprint"] != legs[1]["code_fingerprint"]
    assert superseded(lab) == {str(abandoned.path)}
    paused.assert_identical_to(lab.train(COMMAND, into="unbroken"))


def test_the_new_code_is_what_runs_and_the_old_code_no_longer_finds_the_run(lab, paused):
    write_code(lab, NET.format(0))
    lab.evenstep("run", COMMAND, "accept_edits=true")
    assert paused.series("train/loss")[3:] == pytest.approx([0.693147] * 3, abs=1e-6)
    write_code(lab, NET.format(1))
    assert "Starting at step 0" in lab.evenstep("run", COMMAND).text
    assert len({run.result["run_id"] for run in lab.runs()}) == 2


def test_plan_tells_of_an_edit_and_accepts_none(lab, paused):
    before = paused.result
    assert any("plot added" in note for note in lab.plan(COMMAND)["notes"])
    assert lab.plan(COMMAND, "accept_edits=true")["run_id"] == before["run_id"]
    lab.evenstep("plan -m seed=0,1 accept_edits=true", COMMAND)
    assert paused.result == before


def test_a_run_dir_is_refused_with_the_edit_and_the_setting(lab, paused):
    message = lab.refused("run", COMMAND, f"run_dir={paused.path}")
    assert "plot added" in message and "accept_edits=true" in message
    assert lab.train(COMMAND, "accept_edits=true", into=paused.path).state == ("finished", 6)


def test_an_edit_that_the_weights_do_not_fit_is_refused_and_changes_nothing(lab, paused):
    before = paused.result
    write_code(lab, "def Own(): return nn.Linear(2, 3)")
    assert "does not fit" in lab.refused("run", COMMAND, "accept_edits=true")
    assert paused.result == before


def test_an_edit_that_changes_the_data_is_not_accepted(lab, paused):
    lab.write("own.py", (lab.path / "own.py").read_text().replace(".sin()", ".cos()"))
    assert "the data has changed" in lab.refused("run", COMMAND, "accept_edits=true")


def test_a_sweep_keeps_its_finished_and_its_paused_runs(lab):
    write_code(lab, NET.format(1))
    lab.evenstep("run -m seed=0", COMMAND)
    lab.evenstep("run -m seed=1 train.stop_after=2", COMMAND)
    write_code(lab, NET.format(1) + PLOT)
    lab.evenstep("run -m seed=0,1,2 accept_edits=true", COMMAND)
    assert "3 done" in lab.evenstep("run -m seed=0,1,2", COMMAND).text
    assert lab.legs() == 4
    assert [row["n"] for row in summary(lab)] == ["3"]


def test_superseded_runs_do_not_compete_unless_they_are_asked_for(lab):
    sweep = f"run -m {COMMAND} seed=0,1"
    write_code(lab, NET.format(1))
    lab.evenstep(sweep)
    old = {str(run.path) for run in lab.runs()}
    write_code(lab, NET.format(0))
    said = lab.evenstep(sweep).text
    assert said.count("Own edited") == 1
    new = {str(run.path) for run in lab.runs()} - old
    assert superseded(lab) == old
    table = lab.evenstep("status").out
    assert (table.count("superseded by"), table.count("current")) == (2, 2)

    (row,) = summary(lab)
    assert float(row["mean"]) == pytest.approx(0.693147, abs=1e-6)
    assert "leaves out 2 superseded runs" in lab.last.text
    assert [row["n"] for row in summary(lab, "--superseded")] == ["2", "2"]
    assert evenstep.load_runs(lab.path / "runs").runs.superseded.sum() == 2

    write_code(lab, NET.format(1))
    assert "2 done" in lab.evenstep(sweep).text
    assert superseded(lab) == new


def test_seeds_that_read_different_files_are_not_averaged(lab):
    command = MODEL.replace("own.points", "own.rows").replace("own.Own", "own.Plain")
    write = on_demand(lab)
    write([0, 1] * 6)
    lab.evenstep("run -m seed=0,1", command)
    write([0, 1, 1, 1, *[0, 1] * 4])
    lab.evenstep("run seed=2", command)
    assert sorted(row["n"] for row in summary(lab)) == ["1", "2"]
    assert "different versions of labels/2.npy" in lab.last.text


def test_a_stored_run_without_a_record_is_named_and_goes_on_after_an_edit(lab):
    shutil.copytree(STORED / "0.1.0/kinds", lab.path, dirs_exist_ok=True)
    run = lab.run(next((lab.path / "runs/dropout").iterdir()))
    command = [a for a in run.result["arguments"] if "stop_after" not in a]
    lab.write("project.py", (lab.path / "project.py").read_text() + PLOT)
    said = lab.evenstep("run", command, "train.stop_after=1").text
    assert run.path.name in said and "The code in project.py has changed" in said
    assert superseded(lab) == {str(run.path)}
    lab.evenstep("run", command, "accept_edits=true")
    assert [leg["first_step"] for leg in run.result["legs"]] == [0, 3]


def test_a_stored_run_without_a_record_is_told_from_one_with_other_classes(lab):
    shutil.copytree(STORED / "0.1.0", lab.path, dirs_exist_ok=True)
    lab.write("points.csv", (lab.path / "points.csv").read_text().replace("left", "links"))
    arguments = lab.run("finished").result["arguments"]
    assert "encoding" in lab.refused("run", arguments, "run_dir=finished")


def test_predict_names_an_edit_since_training(lab, paused):
    np.save(lab.path / "new.npy", np.zeros((1, 2), np.float32))
    assert "own.py has changed (plot added)" in lab.evenstep("predict", paused.path, "new.npy").err
