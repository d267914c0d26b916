"""Fine-tune a pretrained model with Evenstep and with Hugging Face's Trainer, and compare.

In full and with LoRA, the losses must agree, and the export must give the logits that Evenstep's
own model gives. This downloads the model. `make finetuning` runs it.

Usage: finetuning.py [MODEL]
"""

import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import load_file

MODEL = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
STEPS, BATCH, WARMUP, RANK, DECAY = 8, 4, 2, 8, 0.01
TOLERANCE = 1e-4
ROWS = [
    {
        "prompt": f"What is {a} times {b}?" + " Think first." * (a % 3),
        "completion": f" It is {a * b}." * (1 + b % 2),
    }
    for a in range(2, 10)
    for b in range(3, 7)
]


def evenstep(folder: Path, *arguments: str) -> None:
    command = [sys.executable, "-m", "evenstep", *" ".join(arguments).split()]
    subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, check=True)


def with_evenstep(folder: Path, rate: float, lora: bool) -> list[float]:
    (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in ROWS))
    evenstep(
        folder,
        f"run +experiment=finetune_lm model.pretrained={MODEL} model.dropout=0 run_dir=run",
        "data.path=rows.jsonl data.holdout=0 train.shuffle=false log.every=1 wandb=disabled",
        f"train.duration={STEPS} train.batch_size={BATCH} hardware=cpu hardware.micro_batch_size=2",
        f"optimizer.lr={rate} optimizer.weight_decay={DECAY} scheduler.warmup={WARMUP}",
        f"model.lora_rank={RANK}" * lora,
    )
    lines = (folder / "run/metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["train/loss"] for line in lines]


def load(lora: bool) -> Any:
    config = transformers.AutoConfig.from_pretrained(MODEL)
    config.update({key: 0.0 for key, value in config.to_dict().items() if "drop" in key and value})
    torch.manual_seed(0)  # Evenstep's seed, which draws the adapters.
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, config=config, dtype="float32")
    adapters = peft.LoraConfig(
        task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"
    )
    return peft.get_peft_model(model, adapters) if lora else model


def with_trainer(folder: Path, rate: float, lora: bool) -> list[float]:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token, rows = tokenizer.eos_token, []
    for row in ROWS:
        prompt = tokenizer.encode(row["prompt"])
        answer = [
            *tokenizer.encode(row["completion"], add_special_tokens=False),
            tokenizer.eos_token_id,
        ]
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    settings = transformers.TrainingArguments(
        str(folder / "trainer"),
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        learning_rate=rate,
        weight_decay=DECAY,
        warmup_steps=WARMUP,
        lr_scheduler_type="cosine",
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    trainer = transformers.Trainer(load(lora), settings, collator, rows)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@torch.no_grad()
def export_difference(folder: Path, lora: bool) -> float:
    evenstep(folder, "export run out")
    loader: Any = peft.AutoPeftModelForCausalLM if lora else transformers.AutoModelForCausalLM
    exported, trained = loader.from_pretrained(folder / "out", dtype="float32"), load(lora)
    trained.load_state_dict(load_file(folder / "run/model.safetensors"))
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder / "out")
    ids = tokenizer("What is 7 times 9?", return_tensors="pt").input_ids
    return float((exported.eval()(ids).logits - trained.eval()(ids).logits).abs().max())


def agrees(lora: bool) -> bool:
    rate = 1e-3 if lora else 5e-5
    with tempfile.TemporaryDirectory() as name:
        ours, theirs = (train(Path(name), rate, lora) for train in (with_evenstep, with_trainer))
        logits = export_difference(Path(name), lora)
    losses = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    print(
        f"{'LoRA' if lora else 'Full'}: the loss goes from {ours[0]:.4f} to {ours[-1]:.4f}, and "
        f"differs from the Trainer's by at most {losses:.1e}. "
        f"The export's logits differ by {logits:.1e}."
    )
    return max(losses, logits) <= TOLERANCE


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    results = [agrees(lora) for lora in (False, True)]
    sys.exit(0 if all(results) else 1)
