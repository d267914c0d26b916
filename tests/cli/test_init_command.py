"""`evenstep init` gives a project that works as printed."""

import shlex
import sys

import pytest

from tests.test_docs import BLOCK, commands_in

FILES = [
    ".gitignore",
    "README.md",
    "conf/experiment/spirals.yaml",
    "data.py",
    "model.py",
    "sweeps/rates.yaml",
]


def files_in(folder):
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())


def test_the_printed_commands_and_the_readme_work_as_pasted(lab):
    printed = lab.evenstep("init", ["new/my project"]).out.partition("Next:\n")[2]
    (cd, folder), *commands = map(shlex.split, printed.splitlines())
    assert (cd, folder) == ("cd", "new/my project")
    lab.path /= folder
    assert files_in(lab.path) == FILES

    plan, train, sweep = (arguments for _, *arguments in commands)
    assert "240" in lab.evenstep(plan).out
    lab.evenstep(train)
    (run,) = lab.runs()
    assert run.result["metrics"]["val/accuracy"] > 0.9
    lab.evenstep(sweep)
    assert [run.state for run in lab.runs()] == [("finished", 240)] * 5

    blocks = BLOCK.findall((lab.path / "README.md").read_text())
    in_readme = [command for _, code in blocks for command in commands_in(code)]
    assert in_readme[:3] == [plan, train, sweep]
    for command in in_readme[3:]:
        lab.evenstep(command)
    assert lab.statuses() == ["finished"] * 6


def test_it_joins_other_files_and_imports_no_torch(lab):
    lab.write("conf/notes.txt", "mine")
    code = "import sys, evenstep.cli as c; c.main(['init', '.']); assert 'torch' not in sys.modules"
    printed = lab.execute([sys.executable, "-c", code], env={"PYTHONPATH": ":".join(sys.path)})
    assert "cd " not in printed.stdout
    assert files_in(lab.path) == sorted([*FILES, "conf/notes.txt"])


@pytest.mark.parametrize("taken", ["mine/.gitignore", "mine/sweeps", "mine"])
def test_it_overwrites_nothing(lab, taken):
    file = lab.write(taken, "precious")
    assert f"would overwrite {taken}, so nothing" in lab.refused("init mine")
    assert file.read_text() == "precious"


def test_it_writes_through_no_dangling_link(lab):
    (lab.path / "model.py").symlink_to("elsewhere.py")
    assert "would overwrite model.py" in lab.refused("init .")


def test_a_folder_that_cannot_be_made_is_named(lab):
    assert "cannot be written: File name too long" in lab.refused("init", "x" * 300)
