"""Hugging Face's Trainer, without a progress bar, validation or checkpoints."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate
from transformers import Trainer, TrainerCallback, TrainingArguments

from benchmarks.speed.trainers.job import Job
from benchmarks.speed.trainers.workloads import (
    build_model,
    build_optimizer,
    build_schedule,
    load_samples,
    mean_loss,
)


class WithLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        # Trainer itself logs only the mean since its last log.
        self.losses = [torch.zeros(())]

    def forward(self, inputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        loss = mean_loss(self.model(inputs), labels)
        self.losses[0] = loss.detach()
        return {"loss": loss}


class Report(TrainerCallback):
    def __init__(self, job: Job, model: WithLoss) -> None:
        self.job, self.model = job, model

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.job.report(state.global_step, self.model.losses[0])


def collate(samples: list[Any]) -> dict[str, Any]:
    inputs, labels = default_collate(samples)
    return {"inputs": inputs, "labels": labels}


def train(job: Job) -> None:
    recipe, samples = job.recipe, load_samples(job)
    arguments = TrainingArguments(
        output_dir=str(job.folder),
        use_cpu=job.device == "cpu",
        max_steps=job.steps,
        per_device_train_batch_size=recipe.batch_size,
        dataloader_drop_last=recipe.drop_last,
        max_grad_norm=recipe.clip_norm,
        logging_steps=recipe.log_every,
        remove_unused_columns=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = WithLoss(build_model(job, samples)).to(job.device)
    optimizer = build_optimizer(job, model)
    Trainer(
        model,
        arguments,
        data_collator=collate,
        train_dataset=samples,
        optimizers=(optimizer, build_schedule(job, optimizer)),
        callbacks=[Report(job, model)],
    ).train()


if __name__ == "__main__":
    train(Job.from_command_line())
