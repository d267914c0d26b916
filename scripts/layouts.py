"""Compare layouts that are too large for the test suite with one process. `make layouts` runs this.

Usage: layouts.py [KEY=VALUE ...], such as hardware=gpu
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

EXPERIMENT = (
    "model=gpt model.layers=4 model.width=32 model.bias=true task=causal_lm precision=fp64 "
    "data=random_tokens data.vocabulary=97 data.context=16 data.samples=53 data.val_samples=11 "
    "train.batch_size=16 train.duration=10 train.clip_norm=0.5 log.every=1 eval.every=5 "
    "optimizer=sgd optimizer.momentum=0.9 hardware=cpu wandb=disabled"
)
LLAMA = "model.positions=rotary model.norm=rms model.feed_forward=swiglu model.kv_heads=2"
LAYOUTS = [
    ("", "parallel=3d"),
    (LLAMA, "parallel=3d parallel.schedule=interleaved parallel.recompute=selective"),
    (LLAMA, "parallel=hsdp parallel.shard_size=2 parallel.tensor=2 parallel.context=2"),
    ("model.experts=4", "parallel=3d parallel.expert=2"),
    ("model.experts=4", "parallel=hsdp parallel.shard_size=4 parallel.expert=2"),
]
KEYS = ("train/loss", "train/grad_norm", "val/loss")
TOLERANCE = 1e-10


def train(settings: str) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        arguments = [*EXPERIMENT.split(), *settings.split(), *sys.argv[1:], f"run_dir={folder}"]
        command = [sys.executable, "-m", "evenstep", "run", *arguments]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def agrees(model: str, layout: str) -> bool:
    pairs = list(zip(train(model), train(f"{model} {layout} hardware.devices=8"), strict=True))
    worst = {key: max(abs(b[key] / a[key] - 1) for a, b in pairs if key in a) for key in KEYS}
    print(f"{layout} {model}\n  " + "  ".join(f"{key} {value:.0e}" for key, value in worst.items()))
    return max(worst.values()) <= TOLERANCE


if __name__ == "__main__":
    results = [agrees(model, layout) for model, layout in LAYOUTS]
    sys.exit(0 if all(results) else 1)
