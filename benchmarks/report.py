"""Time `evenstep report` on made-up runs, and weigh its page.

Usage: report.py [FOLDER [RUNS]], to keep the runs and the report there
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from evenstep.config.settings import validate
from evenstep.runs.folder import RunFolder
from evenstep.runs.result import Result, Status

ROWS = 1000
OPTIMIZERS = {"sgd": 1e-1, "adamw": 3e-3, "lion": 3e-4, "muon": 2e-2}
"""Each with its best rate."""


def write_run(root: Path, number: int, seeds: int) -> None:
    rest, seed = divmod(number, seeds)
    rest, kind = divmod(rest, len(OPTIMIZERS))
    batch, notch = divmod(rest, 5)
    name, best_rate = list(OPTIMIZERS.items())[kind]
    rate, size = float(f"{best_rate * 3.16 ** (notch - 2):.1g}"), 16 * (batch + 1)
    tree = {
        "model": {"name": "mlp"},
        "data": {"name": "digits"},
        "task": {"name": "classification"},
    }
    tree |= {"scheduler": {"name": "cosine"}, "precision": {"name": "fp32"}}
    tree |= {"parallel": {"name": "ddp"}, "hardware": {"name": "cpu"}}
    chosen = {
        "optimizer": {"name": name, "lr": rate},
        "train": {"batch_size": size, "duration": ROWS},
    }
    folder, random = RunFolder(root / f"default/{number:012x}"), np.random.default_rng(number)
    folder.path.mkdir(parents=True)
    folder.write_settings(validate({**tree, **chosen, "seed": seed}), folder.path.name)

    floor = 0.2 + 0.02 * kind + 0.05 * (notch - 2) ** 2 + 0.01 * batch + random.normal(0, 0.01)
    diverges = notch == 4 and seed == kind
    rows = []
    for step, noise in enumerate(random.normal(1, 0.1, 100 if diverges else ROWS).tolist(), 1):
        loss, lr = floor + 2 / (1 + step / 30), rate * (1 + np.cos(np.pi * step / ROWS)) / 2
        train = {"train/loss": loss * noise, "train/grad_norm": noise, "train/lr": lr}
        rows.append(
            {
                "step": step,
                **train,
                "samples": step * size,
                "epoch": step / 90,
                "seconds": step * (3 + kind) / 70,
            }
        )
        if step % 50 == 0:
            rows.append({"step": step, "val/loss": loss + 0.05, "val/count": 360})
    folder.metrics.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    Result(
        run_id=folder.path.name,
        status=Status.DIVERGED if diverges else Status.FINISHED,
        step=int(rows[-1]["step"]),
        steps=ROWS,
        metrics=rows[-2] | rows[-1],
        data_fingerprint="made up",
        wandb_id="none",
        arguments=[
            f"optimizer={name}",
            f"optimizer.lr={rate}",
            f"train.batch_size={size}",
            f"seed={seed}",
        ],
    ).write(folder.result)


def measure(folder: Path, runs: int, seeds: int) -> None:
    for number in range(runs):
        write_run(folder / "runs", number, seeds)
    started = time.monotonic()
    command = [sys.executable, "-m", "evenstep", "report"]
    subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, check=True)
    seconds, size = time.monotonic() - started, (folder / "report/index.html").stat().st_size
    print(
        f"{runs:,} runs, {seeds} to a configuration: {seconds:.1f} s, a page of {size / 1e6:.1f} MB"
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 1000, seeds=5)
    for count in () if sys.argv[1:] else (5, 1):
        with tempfile.TemporaryDirectory() as name:
            measure(Path(name), 1000, count)
