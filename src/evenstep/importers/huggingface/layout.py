"""The global batch, the devices and how the model is spread over them."""

from contextlib import suppress
from pathlib import Path

from evenstep.errors import UsageError
from evenstep.importers.common import device_count, set_batch, set_workers
from evenstep.importers.draft import Draft
from evenstep.importers.reading import read_tree
from evenstep.importers.source import Source

_FSDP_WORDS = {
    **dict.fromkeys(("true", "full_shard", "shard_grad_op", "auto_wrap", "offload"), "fsdp"),
    **dict.fromkeys(("hybrid_shard", "hybrid_shard_zero2"), "hsdp"),
    **dict.fromkeys(("no", "false", "no_shard"), "ddp"),
}


def convert(source: Source, draft: Draft) -> None:
    draft["parallel"] = "ddp"
    if source.flag("use_cpu") or source.flag("no_cuda"):
        draft["hardware"] = "cpu"
    _deepspeed(source, draft)
    _fsdp(source, draft)
    _batch(source, draft)
    _communication(source, draft)
    _compilation(source, draft)
    if source.flag(source.first("activation_checkpointing", "gradient_checkpointing")):
        draft["parallel.recompute"] = "full"
    workers = source.integer("dataloader_num_workers", 0)
    set_workers(draft, workers, source.positive("dataloader_prefetch_factor"))


def _inline_or_file(source: Source, draft: Draft, name: str) -> Source | None:
    """None for a file that cannot be read. The Trainer looks for it in the working folder."""
    value = source.raw(name)
    if not isinstance(value, str) or value.lstrip().startswith("{"):
        return source.options(name)
    file = source.text(name, "")
    for path in (Path(file), source.path.parent / file):
        with suppress(OSError, UsageError):
            if path.is_file():
                return source.part(name, read_tree(path, []))
    draft.assume(f"{name} names {file}, which cannot be read, so its options are left out.")
    return None


def _batch(source: Source, draft: Draft) -> None:
    degrees = _inline_or_file(source, draft, "parallelism_config") or source.part("", {})
    tensor, context = degrees.count("tp_size", 1), degrees.count("cp_size", 1)
    context *= degrees.count("sp_size", 1)
    copies, shards = degrees.count("dp_replicate_size", 1), degrees.count("dp_shard_size", 1)
    draft["parallel.tensor"], draft["parallel.context"] = tensor, context
    if shards > 1:
        draft["parallel"] = "hsdp" if copies > 1 else "fsdp"
        draft.offer("parallel.shard_size", shards * context if copies > 1 else None)
    stated = tensor * context * copies * shards
    devices = device_count(draft, "The global batch may grow with them.", stated)
    replicas = max(1, devices // (tensor * context))
    micro = source.count(source.first("per_gpu_train_batch_size", "per_device_train_batch_size"), 8)
    accumulation = source.count("gradient_accumulation_steps", 1)
    accelerator = _inline_or_file(source, draft, "accelerator_config")
    splits = source.flag("split_batches", bool(accelerator and accelerator.flag("split_batches")))
    batch = micro * accumulation * (1 if splits else replicas)
    set_batch(draft, batch, micro // replicas if splits else micro, devices, replicas)
    name = source.first("per_gpu_eval_batch_size", "per_device_eval_batch_size")
    draft["hardware.eval_micro_batch_size"] = source.count(name, 8)
    if source.flag("auto_find_batch_size"):
        draft["hardware.micro_batch_size"] = "auto"
        draft.differ("If memory is short, the micro-batch shrinks and the global batch stays.")
    if draft["train.remainder"] == "drop" and accumulation > 1:
        draft.differ(
            "An epoch's short last step is dropped whole. The Trainer drops only a short "
            "micro-batch, and so may take one more step in each epoch."
        )
    elif draft["train.remainder"] == "keep" and replicas > 1:
        draft.differ("The Trainer fills an epoch's last batch with repeats, and here it is short.")
    if accumulation > 1 and "evaluation_strategy" in source:
        draft.assume("An epoch ends with a short step, as in 5.x. Version 4.40 rounded down.")


def _deepspeed(source: Source, draft: Draft) -> None:
    if not source.raw("deepspeed"):
        return
    if not (config := _inline_or_file(source, draft, "deepspeed")):
        draft["parallel"] = "fsdp"
        draft.assume("parallel=fsdp stands for DeepSpeed. Every layout gives the same steps.")
        return
    stage = config.integer("zero_optimization.stage", 0)
    places = (f"zero_optimization.offload_{part}.device" for part in ("optimizer", "param"))
    offloads = any(config.text(place, "none") != "none" for place in places)
    draft["parallel"] = "fsdp" if stage > 1 or offloads else "zero" if stage else "ddp"
    if draft["parallel"] == "fsdp":
        draft["parallel.reshard"], draft["parallel.offload_parameters"] = stage > 2, offloads
    if config.below("optimizer.") or config.below("scheduler."):
        draft.differ(
            "The optimizer and the schedule follow the arguments, and not the sections that the "
            "DeepSpeed config has for them."
        )


def _fsdp(source: Source, draft: Draft) -> None:
    words = {word.lower() for word in source.words("fsdp")}
    if unknown := words - _FSDP_WORDS.keys():
        source.refuse("fsdp", f"{min(unknown)} is none of its options")
    kinds = {_FSDP_WORDS[word] for word in words}
    if not kinds or "ddp" in kinds:
        return
    draft["parallel"] = "hsdp" if "hsdp" in kinds else "fsdp"
    config = _inline_or_file(source, draft, "fsdp_config") or source.part("", {})

    def spelled(name: str) -> str:
        return config.first(name, f"fsdp_{name}")

    keeps = bool(words & {"shard_grad_op", "hybrid_shard_zero2"})
    reshard = config.text(spelled("reshard_after_forward"), "").lower()
    draft["parallel.reshard"] = not (keeps or reshard in ("no", "false", "shard_grad_op"))
    offloads = config.flag(spelled("cpu_offload")) or config.flag(spelled("offload_params"))
    draft["parallel.offload_parameters"] = offloads or "offload" in words
    classes = config.words(spelled("transformer_layer_cls_to_wrap"))
    draft["parallel.wrap"] = classes or source.words("fsdp_transformer_layer_cls_to_wrap")
    size = config.positive(spelled("min_num_params"))
    draft["parallel.wrap_size"] = size or source.positive("fsdp_min_num_params")
    if config.flag(spelled("activation_checkpointing")):
        draft["parallel.recompute"] = "full"


def _communication(source: Source, draft: Draft) -> None:
    draft["parallel.unused_parameters"] = source.flag("ddp_find_unused_parameters", True)
    if draft["parallel"] in ("ddp", "zero") and (size := source.positive("ddp_bucket_cap_mb")):
        draft["parallel.bucket_size"] = f"{size}M"
    if source.text("ddp_backend", "auto") == "gloo":
        draft["parallel.backend"] = "gloo"
    else:
        draft.remark("The backend follows the device: nccl on GPUs, or else gloo.", "ddp_backend")
    if (seconds := source.count("ddp_timeout", 1800)) != 1800:
        draft["parallel.timeout"] = f"{seconds}s"


def _compilation(source: Source, draft: Draft) -> None:
    backend = source.text(source.first("torch_compile_backend", "torchdynamo"), None)
    mode = source.text("torch_compile_mode", None)
    if source.flag("torch_compile") or source.flag("use_ipex") or backend or mode:
        draft["compile.scope"] = "model"
        draft.offer("compile.backend", backend)
        draft.offer("compile.mode", mode if backend in (None, "inductor") else None)
