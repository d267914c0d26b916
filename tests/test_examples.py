"""Every example runs, on any layout. scripts/reproduce.py trains them to their goals."""

import json
import shutil
import sys
from importlib.util import find_spec

import pytest
import torch

from tests.support.lab import REPOSITORY
from tests.test_docs import BLOCK

EXAMPLES = REPOSITORY / "examples"
NAMES = sorted(file.stem for file in EXAMPLES.glob("experiment/*.yaml"))


@pytest.fixture
def clone(lab):
    shutil.copytree(EXAMPLES, lab.path / "examples")
    return lab


def scores(run):
    metrics = run.result["metrics"]
    return {name: value for name, value in metrics.items() if name != "seconds"}


@pytest.mark.parametrize("name", NAMES)
def test_each_example_learns_the_same_on_two_ranks_with_accumulation(clone, name):
    command = (
        f"--config-dir examples +experiment={name} precision=fp64 train.batch_size=32 "
        "train.duration=4 eval.every=null eval.max_samples=64"
    )
    one = clone.train(command, into="one")
    first, last = one.series(one.config["eval"]["metric"])
    assert last < first

    split = clone.train(command, "hardware.devices=2 hardware.micro_batch_size=8", into="split")
    split.assert_weights_match(one, 1e-10)
    assert scores(split) == pytest.approx(scores(one), abs=1e-9)
    assert "arning" not in one.log + split.log

    if name in ("gan", "diffusion"):
        index = (one.path / "media/index.jsonl").read_text().splitlines()
        assert [(row["step"], row["kind"]) for row in map(json.loads, index)] == [
            (0, "image"),
            (4, "image"),
        ]


def test_the_study_has_plain_runs_beside_sam(clone):
    jobs = clone.plan("--config-dir examples +sweep=sam")
    assert len(jobs) == 18


@pytest.mark.skipif(not find_spec("lightning"), reason="only `make bench` installs Lightning")
def test_the_ported_module_gives_lightnings_weights(lab):
    for _, code in BLOCK.findall((REPOSITORY / "docs/lightning.md").read_text()):
        if code.startswith("# "):
            code = code.replace("shuffle=True", "shuffle=False")
            lab.write(code.split()[1], code.replace("L.Trainer(", "L.Trainer(precision=64, "))
    save = "from before import module, torch; torch.save(module.net.state_dict(), 'theirs.pt')"
    lab.execute([sys.executable, "-c", save])
    run = lab.train("+experiment=quadrants precision=fp64 train.shuffle=false")
    torch.testing.assert_close(run.weights, torch.load(lab.path / "theirs.pt"), rtol=0, atol=1e-10)
