"""What docs/trust.md says of `_target_`s, weights and tokens."""

import pytest
import torch

from tests.support import toys

TOKEN = "hf_notARealTokenAtAll0123"
MODULE = """\
import pathlib
from tests.support.toys import Traced
pathlib.Path("imported").touch()
"""


def test_only_commands_that_build_the_model_import_a_runs_target(lab):
    lab.write("theirs.py", MODULE)
    lab.train(toys.IDS, "train.duration=1 model._target_=theirs.Traced")
    (imported := lab.path / "imported").unlink()
    for command in ("status run", "cancel run", "sync run", "report run --no-figures"):
        lab.evenstep(command)
    lab.evenstep("export run out")
    lab.train(toys.IDS, "train.duration=2 init.path=run init.load=all", into="mine")
    assert not imported.exists()
    lab.evenstep("eval run")
    assert imported.exists()


@pytest.mark.parametrize("name", ["weights.bin", "weights.safetensors"])
def test_an_object_among_the_weights_is_never_built(lab, name):
    class Payload:
        def __reduce__(self):
            return open, (str(lab.path / "ran"), "w")

    torch.save({"layer.weight": Payload()}, lab.path / name)
    env = {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
    assert "not an intact file" in lab.refused("run", toys.IDS, f"init.path={name}", env=env)


@pytest.mark.parametrize(
    "arguments",
    [
        [toys.IDS, f"+data.token={TOKEN}"],
        [toys.IDS, "wandb.name=${oc.env:HF_TOKEN}"],
        [toys.IDS, "+data.source=postgres://me:hunter2@127.0.0.1/db"],
        [toys.IDS, "hardware=slurm_cpu", ["hardware.setup=['export WANDB_API_KEY=hunter2']"]],
        ["+experiment=shakespeare data.url=https://hunter2@127.0.0.1/mirror"],
    ],
)
def test_credentials_in_settings_are_refused_without_showing_them(lab, arguments):
    message = lab.refused("run", *arguments, env={"HF_TOKEN": TOKEN, "PATH": "/nowhere"})
    assert "no credentials" in message
    assert TOKEN not in message
    assert "hunter2" not in message


def test_no_token_of_the_environment_reaches_a_file_or_the_console(lab, wandb_server):
    tokens = {"HF_TOKEN": TOKEN, "AWS_SECRET_ACCESS_KEY": "not-a-real-secret-key"}
    lab.env |= tokens
    run = lab.train(toys.IDS, "train.duration=2 wandb=online log.level=debug")
    assert f"W&B: {wandb_server.url}" in run.log
    console = lab.last.text + lab.evenstep("report run --no-figures").text
    files = [file.read_bytes() for file in lab.path.rglob("*") if file.is_file()]
    for token in (*tokens.values(), lab.env["WANDB_API_KEY"]):
        assert not any(token.encode() in content for content in (console.encode(), *files))
