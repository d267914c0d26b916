"""An imported run takes the steps of the real Hugging Face Trainer, at its rates."""

import json

import pytest
import torch
from torch import nn

from tests.support.importing import SMALL

SAMPLES = 37


class Recorder(nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}


def trainer_rates(arguments, folder):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    rates = []

    class Watcher(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
            rates.append(optimizer.param_groups[0]["lr"])

    quiet = {"save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
    Trainer(
        Recorder(1, 1),
        TrainingArguments(str(folder), **arguments, **quiet),
        train_dataset=[{"x": torch.ones(1)}] * SAMPLES,
        callbacks=[Watcher()],
    ).train()
    return rates


def schedule(name, **options):
    return {"lr_scheduler_type": name, "lr_scheduler_kwargs": options}


@pytest.mark.filterwarnings("ignore:Both num_training_steps")
@pytest.mark.parametrize(
    "arguments",
    [
        {"gradient_accumulation_steps": 2, "num_train_epochs": 2.5, "warmup_steps": 0.2},
        # The Trainer's floats make 28% of 25 steps 8.
        schedule("cosine_with_min_lr", min_lr_rate=0.1) | {"max_steps": 25, "warmup_steps": 0.28},
        schedule("cosine", num_cycles=1.5) | {"warmup_steps": 3, "dataloader_drop_last": True},
        schedule("polynomial", power=2, lr_end=1e-5) | {"per_device_train_batch_size": 5},
        schedule("cosine_with_restarts", num_cycles=3) | {"max_steps": 20, "warmup_steps": 2},
        schedule("inverse_sqrt") | {"warmup_steps": 4},
        schedule("constant") | {"warmup_steps": 4, "num_train_epochs": 1},
        schedule("warmup_stable_decay", num_decay_steps=5, num_stable_steps=4, min_lr_ratio=0.1)
        | {"warmup_steps": 3},
    ],
    ids=lambda arguments: arguments.get("lr_scheduler_type", "linear"),
)
def test_the_steps_and_rates_are_the_trainers(lab, tmp_path, arguments):
    arguments = arguments | {"learning_rate": 1e-3, "logging_steps": 1}
    lab.write("arguments.json", json.dumps(arguments))
    lab.evenstep("import arguments.json --out conf/experiment/theirs.yaml")
    run = lab.train(
        "+experiment=theirs", SMALL, f"data.holdout={1797 - SAMPLES} eval.max_samples=1"
    )
    expected = trainer_rates(arguments, tmp_path / "trainer")
    assert run.state == ("finished", len(expected))
    assert run.series("train/lr") == pytest.approx(expected, rel=1e-9, abs=1e-18)
