"""Lightning with its default logger, and without a progress bar, validation or checkpoints."""

from typing import Any

from lightning import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.speed.trainers.job import Job
from benchmarks.speed.trainers.workloads import (
    build_model,
    build_optimizer,
    build_schedule,
    load_samples,
    mean_loss,
)


class Module(LightningModule):
    def __init__(self, job: Job, model: nn.Module) -> None:
        super().__init__()
        self.job, self.model = job, model

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        inputs, targets = batch
        loss = mean_loss(self.model(inputs), targets)
        self.log("train/loss", loss)
        return loss

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.job.report(self.global_step, outputs["loss"])

    def configure_optimizers(self) -> Any:
        optimizer = build_optimizer(self.job, self.model)
        if not self.job.recipe.is_scheduled:
            return optimizer
        schedule = {"scheduler": build_schedule(self.job, optimizer), "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": schedule}


def train(job: Job) -> None:
    recipe, samples = job.recipe, load_samples(job)
    loader = DataLoader(
        samples,
        recipe.batch_size,
        shuffle=True,
        drop_last=recipe.drop_last,
        pin_memory=job.device != "cpu",
    )
    trainer = Trainer(
        accelerator=job.device,
        devices=1,
        max_steps=job.steps,
        gradient_clip_val=recipe.clip_norm,
        log_every_n_steps=recipe.log_every,
        default_root_dir=job.folder,
        enable_progress_bar=False,
        enable_checkpointing=False,
    )
    trainer.fit(Module(job, build_model(job, samples)), loader)


if __name__ == "__main__":
    train(Job.from_command_line())
