"""Train the shipped experiments and the examples in full, and compare each with its goal.

`make results` runs this. Usage: reproduce.py [EXPERIMENT [KEY=VALUE ...]]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

GOALS = {
    "digits": ("val/accuracy", 0.96),
    "fashion_mlp": ("val/accuracy", 0.87),
    "fashion_cnn": ("val/accuracy", 0.90),
    "shakespeare": ("val/loss", 1.95),
    "shakespeare_moe": ("val/loss", 1.95),
    "shakespeare_speedrun": ("val/loss", 1.88),
    "vae": ("val/loss", 24.5),
    "gan": ("val/distance", 0.04),
    "diffusion": ("val_ema/loss", 0.33),
    "contrastive": ("val/neighbour_accuracy", 0.75),
    "distillation": ("val/accuracy", 0.96),
    "lstm": ("val/accuracy", 0.99),
    "sam": ("sharpness", 1.7),
}


def reproduce(experiment: str, overrides: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        command = ["run", f"+experiment={experiment}", f"run_dir={folder}", "wandb=disabled"]
        if Path("examples/experiment", f"{experiment}.yaml").exists():
            command[1:1] = ["--config-dir", "examples"]
        finished = subprocess.run(
            [sys.executable, "-m", "evenstep", *command, *overrides], stdout=subprocess.DEVNULL
        )
        if finished.returncode:
            print(f"{experiment}: FAILED with exit code {finished.returncode}")
            return False
        metrics = json.loads(Path(folder, "result.json").read_text())["metrics"]
    metric, goal = GOALS[experiment]
    is_met = metrics[metric] >= goal if metric.endswith("accuracy") else metrics[metric] <= goal
    test = f", test/accuracy {metrics['test/accuracy']:.4f}" if "test/accuracy" in metrics else ""
    print(
        f"{experiment}: {metric} {metrics[metric]:.4f} ({'meets' if is_met else 'MISSES'} {goal})"
        f"{test}, {metrics['seconds']:.0f} s of training"
    )
    return bool(is_met)


if __name__ == "__main__":
    results = [reproduce(experiment, sys.argv[2:]) for experiment in sys.argv[1:2] or GOALS]
    sys.exit(0 if all(results) else 1)
