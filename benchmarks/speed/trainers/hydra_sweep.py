"""Lightning under Hydra's default launcher.

Usage: hydra_sweep.py -m +data=FOLDER +steps=N +lr=RATE,RATE,... +seed=SEED,SEED,...
"""

from dataclasses import replace
from pathlib import Path

import hydra
from omegaconf import DictConfig

from benchmarks.speed.recipes import FASHION_MLP
from benchmarks.speed.trainers.job import Job
from benchmarks.speed.trainers.with_lightning import train


@hydra.main(version_base=None)
def main(config: DictConfig) -> None:
    recipe, folder = replace(FASHION_MLP, lr=config.lr), Path(f"runs/{config.lr}-{config.seed}")
    train(Job(recipe, config.steps, Path(config.data), seed=config.seed, folder=folder))


if __name__ == "__main__":
    main()
