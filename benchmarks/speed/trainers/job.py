"""What one training is asked to do, and how it reports its progress."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from torch import Tensor

from benchmarks.speed.recipes import RECIPES, Recipe


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    steps: int
    data: Path
    device: str = "cpu"
    seed: int = 0
    folder: Path = Path("run")

    @classmethod
    def from_command_line(cls) -> Self:
        recipe, steps, data, device = sys.argv[1:]
        return cls(RECIPES[recipe], int(steps), Path(data), device)

    def report(self, step: int, loss: Tensor) -> None:
        """At the steps that Evenstep logs and in its format, so that one reader serves all."""
        if step % self.recipe.log_every and step != self.steps:
            return
        row = json.dumps({"step": step, "train/loss": loss.item()})
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "metrics.jsonl").open("a") as file:
            file.write(row + "\n")
