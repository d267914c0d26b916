"""Store paused and finished runs of this version, which all later versions are tested on."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import evenstep

STORED = Path(__file__).resolve().parents[1] / "tests" / "compatibility" / "stored"

_ARGUMENTS = (
    "model=mlp model.hidden=[4] data=table data.path=points.csv data.target=side data.holdout=10 "
    "optimizer=adamw optimizer.lr=0.05 scheduler=cosine precision=fp64 train.batch_size=8 "
    "train.duration=8 eval.every=4 log.every=1 checkpoint.keep=1 hardware=cpu wandb=disabled"
)
_STARTS = {
    "finished": "",
    # Sharded and inside an epoch, so that pieces and the position in the data are stored too.
    "paused": "train.stop_after=3 hardware.devices=2 parallel=fsdp",
}

_COMMON = (
    "precision=fp64 train.batch_size=8 train.duration=8 eval.every=4 log.every=1 "
    "checkpoint.keep=1 hardware=cpu hardware.threads=1 wandb=disabled"
)
_OWN = "model=custom data=custom data._target_=project.load optimizer=sgd optimizer.lr=0.1"
KINDS = {
    "dropout": f"{_OWN} model._target_=project.Dropped optimizer.momentum=0.9",
    "batch_norm": f"{_OWN} model._target_=project.Normed hardware.micro_batch_size=4",
    "muon": "model=mlp model.hidden=[4,4] data=table data.path=points.csv data.target=side "
    "optimizer=muon optimizer.lr=0.02",
    "lora": "model=huggingface model.pretrained=base model.lora_rank=2 task=causal_lm data=text "
    "data.path=sentences.txt data.context=8 optimizer=adamw optimizer.lr=0.01",
}
"""Each is stored paused, in the folder that its id names, beside the record of an unbroken run."""

_PROJECT = """import torch
from torch import nn
from torch.utils.data import TensorDataset


class Dropped(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 6), nn.Tanh(), nn.Dropout(0.5), nn.Linear(6, 2))


class Normed(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2))


def load():
    def points(count):
        inputs = torch.randint(-50, 50, (count, 2)) / 32
        return TensorDataset(inputs, (inputs.sum(1) > 0).long())

    return {"train": points(40), "val": points(10)}
"""


def main() -> None:
    version = STORED / evenstep.__version__
    parts = {version: _store_table_runs, version / "kinds": _store_kinds}
    if all(target.exists() for target in parts):
        sys.exit(f"{version} exists, and must stay as that version wrote it.")
    for target, store in parts.items():
        if not target.exists():
            with TemporaryDirectory() as name:
                folder = Path(name).resolve()
                (folder / "points.csv").write_text(_points())
                store(folder)
                for result in folder.rglob("result.json"):
                    _remove_this_machine(result.parent, folder)
                shutil.copytree(folder, target, ignore=shutil.ignore_patterns("__pycache__"))


def _store_table_runs(folder: Path) -> None:
    for run, more in _STARTS.items():
        _evenstep(f"run {_ARGUMENTS} {more} run_dir={run}", folder)
    predictions = _evenstep("predict finished points.csv --json", folder)
    (folder / "predictions.json").write_text(json.dumps(json.loads(predictions)) + "\n")


def _store_kinds(folder: Path) -> None:
    (folder / "project.py").write_text(_PROJECT)
    (folder / "sentences.txt").write_text(_points().replace(",", " is "))
    _write_language_model(folder / "base", (folder / "sentences.txt").read_text())
    for name, arguments in KINDS.items():
        command = f"run {_COMMON} {arguments} name={name}"
        _evenstep(f"{command} train.stop_after=3", folder)
        _evenstep(f"{command} run_dir=unbroken", folder)
        (folder / "unbroken/metrics.jsonl").rename(folder / f"{name}.jsonl")
        shutil.rmtree(folder / "unbroken")


def _write_language_model(folder: Path, text: str) -> None:
    import tokenizers
    import torch
    import transformers

    words = {word: n for n, word in enumerate(["</s>", *sorted({*text.split()})])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="</s>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    library: Any = transformers
    library.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": len(words)}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 16}
    torch.manual_seed(0)
    config = library.LlamaConfig(**sizes, **counts, bos_token_id=0, eos_token_id=0)
    library.LlamaForCausalLM(config).save_pretrained(folder)


def _evenstep(arguments: str, folder: Path) -> str:
    command = [sys.executable, "-m", "evenstep", *arguments.split()]
    return subprocess.check_output(command, cwd=folder, text=True)


def _points() -> str:
    chance = random.Random(0)
    rows = [(round(chance.uniform(-1, 1), 2), chance.choice(["red", "blue"])) for _ in range(40)]
    return "x,colour,side\n" + "".join(f"{x},{c},{'left' if x < 0 else 'right'}\n" for x, c in rows)


def _remove_this_machine(run: Path, workdir: Path) -> None:
    (run / ".lock").unlink(missing_ok=True)
    for file in (run / "config.yaml", run / "log.txt"):
        file.write_text(file.read_text().replace(f"{workdir}{os.sep}", ""))
    result = json.loads((run / "result.json").read_text()) | {"workdir": None}
    for leg in result["legs"]:
        leg["host"] = "host"
    (run / "result.json").write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main()
