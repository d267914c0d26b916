"""Rules that several trainers share."""

import re
from pathlib import PurePosixPath

from evenstep.importers.draft import Draft
from evenstep.importers.source import Source

LOG_LEVELS = {
    **{level: level for level in ("debug", "info", "warning", "error")},
    "detail": "debug",
    "verbose": "debug",
    "warn": "warning",
    "critical": "error",
    "fatal": "error",
}

_FOREIGN_CHECKPOINTS = (".ckpt", ".mdl")
_HUB_STRATEGIES = {
    "end": "its model at the end",
    "every_save": "its model at each save",
    "checkpoint": "its model and its newest checkpoint at each save",
    "all_checkpoints": "its model and every checkpoint",
}


def device_count(draft: Draft, consequence: str, default: int = 1) -> int:
    """For a file that does not state it."""
    if not draft.given_devices:
        draft.assume(
            f"{default} device{'s' * (default != 1)}: the file does not say how many. "
            f"{consequence} For another count, import again with --devices N."
        )
    return draft.given_devices or default


def set_batch(draft: Draft, batch: int, micro: int | None, devices: int, replicas: int) -> None:
    draft["train.batch_size"], draft["hardware.devices"] = batch, devices
    if micro and batch % (micro * replicas) == 0:
        draft["hardware.micro_batch_size"] = micro
    elif micro:
        draft.assume(
            f"Micro-batches of {micro} on {replicas} replicas do not divide the global batch of "
            f"{batch}, so each replica takes its whole share at once."
        )
    if devices > 1:
        draft.assume(
            f"All {devices} devices are in one machine. For several, set hardware.nodes, and "
            "hardware.devices to the count in each."
        )


def set_seed(source: Source, draft: Draft, name: str) -> None:
    """For trainers that leave a run unseeded by default."""
    draft["seed"] = source.integer(name, 0)
    if name not in source:
        draft.assume("seed=0: the source is unseeded, and every run here has a seed.")


def set_workers(draft: Draft, workers: int, prefetch: int | None) -> None:
    draft["hardware.workers"] = workers
    if workers:
        draft.offer("hardware.prefetch", prefetch)


def set_start(draft: Draft, path: str, parts: str | list[str]) -> None:
    if (suffix := PurePosixPath(path).suffix) in _FOREIGN_CHECKPOINTS:
        why = f"Evenstep cannot read {suffix} files. Convert {path} to safetensors, or set null."
        draft.require("init.path", why)
    else:
        draft["init.path"] = path
    draft["init.load"] = parts
    if parts != ["model"]:
        draft.differ(
            "Only Evenstep's own checkpoints can give an optimizer state and a step. To start "
            "from the other trainer's weights, set init.load=[model]."
        )


def set_hub(source: Source, draft: Draft, repo: str | None, private: bool) -> None:
    """Hugging Face and mindformers name these fields alike."""
    if not source.flag("push_to_hub"):
        return
    draft["hub.repo"] = repo or file_name(PurePosixPath(draft["root"]).name) or "model"
    if not re.fullmatch(r"([\w.-]+/)?[\w.-]+", draft["hub.repo"]):
        draft.require("hub.repo", f"{repo} is not the name of a repository.")
    draft["hub.push"] = source.choice("hub_strategy", _HUB_STRATEGIES, "every_save")
    draft["hub.private"] = source.flag("hub_private_repo", private)
    draft.uploads["hub.repo"] = (
        f"The run will upload {_HUB_STRATEGIES[draft['hub.push']]} to {draft['hub.repo']} on the "
        f"Hugging Face Hub, if HF_TOKEN or a login gives it a token. A new repository is "
        f"{'private' if draft['hub.private'] else 'PUBLIC'}. To upload nothing, remove the hub "
        "section from the experiment."
    )


def set_gpt(draft: Draft, shape: dict[str, object]) -> None:
    draft["model"], draft["task"] = "gpt", "causal_lm"
    for key, value in shape.items():
        draft.offer(f"model.{key}", value)
    draft.differ(
        "model=gpt has the source's sizes. Its initial weights and norm constants are its own, "
        "and its vocabulary is that of data.tokenizer."
    )


def file_name(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", text).strip("._+-")[:100]
