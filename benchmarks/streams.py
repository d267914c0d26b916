"""Stream 100 MB and 1 GB of JSON Lines: peak memory, and the time to resume near the end.

Usage: streams.py [MEGABYTES ...]
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

CONTEXT, BATCH, ROUNDS = 1024, 512, 3
EXPERIMENT = (
    "data=text data.path=rows.jsonl data.stream=true data.tokenizer=bytes data.holdout=8 "
    f"data.context={CONTEXT} task=custom task._target_=light.loss model=custom "
    f"model._target_=light.Net train.batch_size={BATCH} train.duration=1epochs wandb=disabled"
)
# All but free, so that a whole epoch is quick and what is measured is the stream.
MODEL = """
import torch

class Net(torch.nn.Linear):
    def __init__(self): super().__init__(1, 1)
    def forward(self, tokens): return super().forward(tokens[:, :1] / 256)

def loss(output, target): return (output[:, 0] - target[:, 0] / 256) ** 2
"""


class Measured(NamedTuple):
    seconds: float
    megabytes: float


def write_rows(file: Path, megabytes: int) -> None:
    generator = random.Random(0)
    words = ["".join(generator.choices("abcdefghijklmnop", k=2 + n % 7)) for n in range(5000)]
    with file.open("w") as rows:
        while rows.tell() < megabytes * 10**6:
            text = " ".join(generator.choices(words, k=generator.randint(20, 600)))
            rows.write(json.dumps({"text": text}) + "\n")


def run(folder: Path, name: str, steps: int) -> Measured:
    arguments = f"run {EXPERIMENT} run_dir={name} train.stop_after={steps}".split()
    environment, started = os.environ | {"EVENSTEP_CACHE": str(folder / "cache")}, time.monotonic()
    command = [sys.executable, "-m", "evenstep", *arguments]
    process = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The run {name} failed.")
    return Measured(time.monotonic() - started, usage.ru_maxrss / 1024)


def measure(megabytes: int) -> float:
    """Returns the peak memory."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "light.py").write_text(MODEL)
        write_rows(folder / "rows.jsonl", megabytes)
        first = run(folder, "long", steps=1)
        steps = json.loads((folder / "long/result.json").read_text())["steps"]
        epoch = run(folder, "long", steps - 2 * ROUNDS - 1)
        pairs = [(run(folder, f"fresh{n}", 1), run(folder, "long", 1)) for n in range(ROUNDS)]
    fresh, resumed = (
        statistics.median(one.seconds for one in side) for side in zip(*pairs, strict=True)
    )
    peak = max(first.megabytes, epoch.megabytes)
    print(
        f"{megabytes:,} MB: peak memory {peak:.0f} MiB; first start with counting "
        f"{first.seconds:.1f} s; {steps:,} steps {epoch.seconds:.1f} s; a fresh start "
        f"{fresh:.1f} s; a resume near the end {resumed:.1f} s ({resumed - fresh:+.1f} s)"
    )
    return peak


if __name__ == "__main__":
    peaks = [measure(int(size)) for size in sys.argv[1:] or (100, 1000)]
    print(f"Peak memory differs by {max(peaks) / min(peaks) - 1:.1%}.")
