"""Run folders with given numbers, written by hand in the documented format."""

import json

import yaml

BASE = {
    "model": {"name": "mlp"},
    "data": {"name": "digits"},
    "task": {"name": "classification"},
    "scheduler": {"name": "constant"},
    "precision": {"name": "fp32"},
    "parallel": {"name": "ddp"},
    "hardware": {"name": "cpu"},
    "train": {"batch_size": 8, "duration": 30},
}
LEG = {
    "started": "",
    "first_step": 0,
    "last_step": 30,
    "host": "",
    "slurm_job": None,
    "commit": None,
}
LEG |= dict.fromkeys(("nodes", "devices", "micro_batch", "accumulation", "threads", "workers"), 1)
LEG |= {"device": "cpu", "parallel": "ddp", "versions": {"torch": "2.13"}}


def write_run(root, final, optimizer="sgd", lr=0.1, seed=0, settings=None, leg=None, **result):
    """Its val/loss is `final` + 2, + 1 and + 0 at steps 10, 20 and 30. None diverges at 20."""
    root.mkdir(parents=True, exist_ok=True)
    folder = root / f"run{len(list(root.iterdir())):03}"
    folder.mkdir()
    tree = BASE | {"seed": seed, "optimizer": {"name": optimizer, "lr": lr}} | (settings or {})
    (folder / "config.yaml").write_text(
        f"# The settings of Evenstep run {folder.name}\n{yaml.dump(tree)}"
    )
    rows = []
    for step in (10, 20) if final is None else (10, 20, 30):
        loss = (9 if final is None else final) + 3 - step / 10
        rows.append(
            {
                "step": step,
                "train/loss": loss,
                "train/lr": lr,
                "samples": 8 * step,
                "seconds": step / 2 + seed,
            }
        )
        rows.append({"step": step, "val/loss": loss, "val/accuracy": loss / 10})
    if final is None:
        rows[-2:] = [rows[-2] | {"train/loss": None}]
    else:
        rows.append({"step": 30, "test/loss": final + 0.125, "test/count": 5})
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    record = {
        "format": 1,
        "run_id": folder.name,
        "status": "diverged" if final is None else "finished",
        "step": rows[-1]["step"],
        "steps": 30,
        "metrics": {key: value for row in rows for key, value in row.items() if key != "step"},
        "data_fingerprint": "digits",
        "wandb_id": "",
        "arguments": [
            "+experiment=digits",
            f"optimizer={optimizer}",
            f"optimizer.lr={lr}",
            f"seed={seed}",
        ],
        "legs": [LEG | (leg or {})],
    }
    (folder / "result.json").write_text(json.dumps(record | result))
    return folder


GRID = {
    ("sgd", 0.01): [0.9, 0.8, 0.85],
    ("sgd", 0.1): [0.5, 0.42, 0.46],
    ("sgd", 1.0): [0.1, 0.2, None],
    ("adamw", 0.001): [0.15, 0.25],
    ("adamw", 0.01): [0.3, 0.2, 0.28],
    ("adamw", 0.1): [0.7, 0.75, 0.6],
}
"""The two lowest means are those with a diverged seed and with a missing one."""


def write_grid(root):
    for (optimizer, lr), finals in GRID.items():
        for seed, final in enumerate(finals):
            write_run(root, final, optimizer, lr, seed)
