"""The floor: a bare loop with fused AdamW, foreach clipping and whole-batch indexing."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from benchmarks.speed.trainers.job import Job
from benchmarks.speed.trainers.workloads import (
    Samples,
    build_model,
    build_optimizer,
    load_samples,
    mean_loss,
)


def shuffled_batches(job: Job, size: int) -> Iterator[Tensor]:
    batch_size = job.recipe.batch_size
    used = size - size % batch_size if job.recipe.drop_last else size
    while True:
        yield from torch.randperm(size, device=job.device)[:used].split(batch_size)


def train(job: Job, samples: Samples) -> None:
    recipe, device = job.recipe, job.device
    samples = replace(samples, inputs=samples.inputs.to(device), targets=samples.targets.to(device))
    model = build_model(job, samples).to(device)
    optimizer, parameters = build_optimizer(job, model), list(model.parameters())
    for step, indices in enumerate(islice(shuffled_batches(job, len(samples)), job.steps)):
        if recipe.is_scheduled:
            for group in optimizer.param_groups:
                group["lr"] = recipe.lr * recipe.lr_share(step, job.steps)
        inputs, targets = samples[indices]
        loss = mean_loss(model(inputs), targets)
        loss.backward()
        clip_grad_norm_(parameters, recipe.clip_norm, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        job.report(step + 1, loss)


if __name__ == "__main__":
    asked = Job.from_command_line()
    train(asked, load_samples(asked))
