"""The data, model, loss and optimizer that the floor and the peers share."""

import gzip
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import Dataset

from benchmarks.speed.recipes import SHAKESPEARE
from benchmarks.speed.trainers.job import Job
from benchmarks.speed.trainers.models import CONTEXT, GPT, mlp

HELD_OUT_IMAGES = 5000
TRAINING_SHARE_OF_TEXT = 0.9


@dataclass
class Samples(Dataset[tuple[Tensor, Tensor]]):
    inputs: Tensor
    targets: Tensor
    classes: int

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int | Tensor) -> tuple[Tensor, Tensor]:
        inputs = self.inputs[index]
        return inputs / 255 if inputs.dtype == torch.uint8 else inputs, self.targets[index]


def load_samples(job: Job) -> Samples:
    return _text(job.data) if job.recipe.name == SHAKESPEARE.name else _images(job.data)


def _images(folder: Path) -> Samples:
    def read(name: str, header: int) -> Tensor:
        content = gzip.decompress((folder / name).read_bytes())
        return torch.from_numpy(np.frombuffer(content, np.uint8, offset=header).copy())

    images = read("train-images-idx3-ubyte.gz", header=16).view(-1, 784)
    labels = read("train-labels-idx1-ubyte.gz", header=8).long()
    size = len(labels) - HELD_OUT_IMAGES
    return Samples(images[:size], labels[:size], classes=10)


def _text(file: Path) -> Samples:
    alphabet, codes = np.unique(np.fromfile(file, np.uint8), return_inverse=True)
    tokens = torch.from_numpy(codes)
    size = int(TRAINING_SHARE_OF_TEXT * len(tokens)) // CONTEXT * CONTEXT
    inputs, targets = tokens[:size], tokens[1 : size + 1]
    return Samples(inputs.view(-1, CONTEXT), targets.view(-1, CONTEXT), len(alphabet))


def build_model(job: Job, samples: Samples) -> nn.Module:
    torch.manual_seed(job.seed)
    build = GPT if job.recipe.name == SHAKESPEARE.name else mlp
    return build(samples.classes, job.recipe.dropout)


def mean_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return cross_entropy(logits.flatten(0, -2), targets.flatten())


def build_optimizer(job: Job, model: nn.Module) -> torch.optim.AdamW:
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    groups: list[dict[str, Any]] = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(
        groups,
        lr=job.recipe.lr,
        betas=job.recipe.betas,
        weight_decay=job.recipe.weight_decay,
        fused=True,
    )


def build_schedule(job: Job, optimizer: torch.optim.Optimizer) -> LambdaLR:
    return LambdaLR(optimizer, lambda step: job.recipe.lr_share(step, job.steps))
