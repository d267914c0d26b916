"""A user's text stays text: in printed commands, in batch scripts, and on its way to Slurm."""

import json
import os
import re
import sys

import pytest

from evenstep.config.wording import as_override
from tests.support import toys

ODD = """it's "a" $(touch ran) `touch ran` ${HOME}, #1 é"""
SHORT = f"{toys.IDS} train.duration=2"
SLURM = f"{SHORT} hardware=slurm_cpu"
SHOW_ARGUMENTS = """printf '%s\\0' "$@\""""


def pasted(lab, text):
    """The words that bash makes of it."""
    words = lab.execute(["bash", "-c", f"printf '%s\\0' {text}"]).stdout.split("\0")[:-1]
    assert not (lab.path / "ran").exists()
    return words


def test_printed_commands_work_when_pasted(lab):
    name = f"-{ODD} 10%\\"
    place = [as_override("run_dir", name)]
    advice = lab.evenstep("run", SHORT, place, "fresh=true train.stop_after=1").text
    again = re.search("The same command with (.*) goes on", advice)[1]
    lab.evenstep("run", SHORT, pasted(lab, again))
    assert lab.run(name).state == ("finished", 2)

    advice = lab.refused("run", SHORT, "train.duration=3", place)
    origin = re.search(r"also add (.*)\.$", advice)[1]
    assert lab.train(SHORT, "train.duration=3", pasted(lab, origin)).steps("train/loss") == [3]


@pytest.fixture
def programs(lab, tmp_path):
    """Stand-ins for Slurm's programs, which keep their environment and their arguments."""
    folder = tmp_path / "bin"
    folder.mkdir()
    answers = {"sbatch": "Submitted batch job 7", "srun": "", "squeue": "", "scontrol": ""}
    for name, answer in answers.items():
        script = f'#!/bin/sh\nenv >"$0.env"\n{SHOW_ARGUMENTS} >"$0.arguments"\necho {answer}\n'
        (folder / name).write_text(script)
        (folder / name).chmod(0o755)
    lab.env["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"
    return folder


def as_sbatch_reads(line):
    """Unlike a shell, it takes a backslash for an escape inside quotes too."""
    pieces = re.findall(r"""'((?:\\.|[^'\\])*)'|"((?:\\.|[^"\\])*)"|((?:\\.|[^'"\\])+)""", line)
    assert not any(re.search(r"[\s#]", bare) for *_, bare in pieces)
    return re.sub(r"\\(.)", r"\1", "".join(map("".join, pieces)))


def test_text_stays_text_in_a_batch_script(lab, programs):
    comment = f"{ODD} 10% a\\b\\".replace("{HOME}", "HOME")
    lab.write("conf/hardware/ours.yaml", json.dumps({"name": "slurm_cpu", "comment": comment}))
    lab.evenstep("run", SHORT, "hardware=ours", [as_override("root", ODD)])
    (script,) = lab.path.rglob("7_submission.sh")
    lines = re.findall("^#SBATCH (.*)", script.read_text(), re.MULTILINE)
    options = dict(as_sbatch_reads(line).partition("=")[::2] for line in lines)
    assert options["--comment"] == comment
    assert options["--output"] == f"{script.parent}/%j_0_log.out"

    lab.execute(["bash", script])
    arguments = (programs / "srun.arguments").read_text().split("\0")[:-1]
    assert {sys.executable, f"{script.parent}/%j_%t_log.out"} < set(arguments)
    assert arguments[-1] == str(script.parent)
    assert script.is_relative_to(lab.path / ODD)
    assert not (lab.path / "ran").exists()


@pytest.mark.parametrize("name", ["100%j", "a\\b"])
def test_a_folder_that_slurm_would_misread_is_refused(lab, programs, name):
    assert "Slurm cannot write" in lab.refused("run", SLURM, [as_override("root", name)])
    assert not (programs / "sbatch.arguments").exists()


@pytest.mark.parametrize("key", ["root", "run_dir", "name"])
def test_a_line_break_in_a_folders_name_is_refused(lab, key):
    assert "one line" in lab.refused("run", SLURM, [f"{key}='a\ntouch ran'"])


def test_slurms_variables_neither_overrule_settings_nor_hide_jobs(lab, programs):
    names = "JOB_NAME", "PARTITION", "TIMELIMIT", "ACCOUNT"
    lab.env |= {f"SBATCH_{name}": "mine" for name in names} | {"SQUEUE_PARTITION": "mine"}
    lab.evenstep("run", SLURM, "hardware.partition=other hardware.time=1h")
    assert re.findall("SBATCH_.*", (programs / "sbatch.env").read_text()) == ["SBATCH_ACCOUNT=mine"]
    assert "SQUEUE_" not in (programs / "squeue.env").read_text()
