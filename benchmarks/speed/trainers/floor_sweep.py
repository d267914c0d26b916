"""The floor of a sweep: a forked single-thread worker for each core, sharing the loaded data.

Usage: floor_sweep.py DATA STEPS RATE,RATE,... SEED,SEED,...
"""

import multiprocessing
import os
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch

from benchmarks.speed.recipes import FASHION_MLP
from benchmarks.speed.trainers.floor import train
from benchmarks.speed.trainers.job import Job
from benchmarks.speed.trainers.workloads import load_samples


def train_point(rate: str, seed: str) -> None:
    recipe, folder = replace(FASHION_MLP, lr=float(rate)), Path(f"runs/{rate}-{seed}")
    train(replace(base, recipe=recipe, seed=int(seed), folder=folder), samples)


if __name__ == "__main__":
    data, steps, rates, seeds = sys.argv[1:]
    torch.set_num_threads(1)  # Before any work, since a fork after OpenMP has started hangs.
    base = Job(FASHION_MLP, int(steps), Path(data))
    samples = load_samples(base)
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        pool.starmap(train_point, product(rates.split(","), seeds.split(",")), chunksize=1)
