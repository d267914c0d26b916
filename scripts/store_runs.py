"""Store a paused and a finished run of this version, which all later versions are tested on."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import evenstep

STORED = Path(__file__).resolve().parents[1] / "tests" / "compatibility" / "stored"

_ARGUMENTS = (
    "model=mlp model.hidden=[4] data=table data.path=points.csv data.target=side data.holdout=10 "
    "optimizer=adamw optimizer.lr=0.05 scheduler=cosine precision=fp64 train.batch_size=8 "
    "train.duration=8 eval.every=4 log.every=1 checkpoint.keep=1 hardware=cpu wandb=disabled"
)
_STARTS = {
    "finished": "",
    # Sharded and inside an epoch, so that pieces and the position in the data are stored too.
    "paused": "train.stop_after=3 hardware.devices=2 parallel=fsdp",
}


def main() -> None:
    target = STORED / evenstep.__version__
    if target.exists():
        sys.exit(f"{target} exists, and must stay as that version wrote it.")
    with TemporaryDirectory() as name:
        folder = Path(name).resolve()
        (folder / "points.csv").write_text(_points())
        for run, more in _STARTS.items():
            _evenstep(f"run {_ARGUMENTS} {more} run_dir={run}", folder)
        predictions = _evenstep("predict finished points.csv --json", folder)
        (folder / "predictions.json").write_text(json.dumps(json.loads(predictions)) + "\n")
        for run in _STARTS:
            _remove_this_machine(folder / run)
        shutil.copytree(folder, target)


def _evenstep(arguments: str, folder: Path) -> str:
    command = [sys.executable, "-m", "evenstep", *arguments.split()]
    return subprocess.check_output(command, cwd=folder, text=True)


def _points() -> str:
    chance = random.Random(0)
    rows = [(round(chance.uniform(-1, 1), 2), chance.choice(["red", "blue"])) for _ in range(40)]
    return "x,colour,side\n" + "".join(f"{x},{c},{'left' if x < 0 else 'right'}\n" for x, c in rows)


def _remove_this_machine(run: Path) -> None:
    (run / ".lock").unlink(missing_ok=True)
    for file in (run / "config.yaml", run / "log.txt"):
        file.write_text(file.read_text().replace(f"{run.parent}{os.sep}", ""))
    result = json.loads((run / "result.json").read_text()) | {"workdir": None}
    for leg in result["legs"]:
        leg["host"] = "host"
    (run / "result.json").write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main()
