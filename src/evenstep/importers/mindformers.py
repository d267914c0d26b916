"""Imports mindformers' nested YAML, and its TrainingArguments as a flat file."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from evenstep.importers.draft import (
    Draft,
    device_count,
    epochs,
    file_name,
    percent,
    rounded,
    set_batch,
    set_gpt,
    set_hub,
    set_start,
    set_workers,
)
from evenstep.importers.source import Entry, Source, Tree, leaves
from evenstep.importers.table import fields_of

# A YAML file has other keys than the arguments, and other defaults.


SECTIONS = ("runner_config", "runner_wrapper", "lr_schedule", "parallel_config", "base_config")

_SAVER = "callbacks.CheckpointMonitor"
_SCALER = "runner_wrapper.scale_sense"
_RENAMED = {
    "load_checkpoint": "resume_from_checkpoint",
    "src_strategy_path_or_dir": "src_strategy",
    "eval_step_interval": "eval_steps",
    "eval_epoch_interval": "eval_epochs",
    "profile_stop_step": "profile_end_step",
    "runner_config.epochs": "num_train_epochs",
    "optimizer.type": "optim",
    "optimizer.beta1": "adam_beta1",
    "optimizer.beta2": "adam_beta2",
    "optimizer.eps": "adam_epsilon",
    "optimizer.weight_decay": "weight_decay",
    "lr_schedule.type": "lr_scheduler_type",
    "runner_wrapper.type": "wrapper_type",
    f"{_SCALER}.type": "scale_sense",
    f"{_SCALER}.scale_factor": "loss_scale_factor",
    f"{_SCALER}.scale_window": "loss_scale_window",
    f"{_SAVER}.prefix": "save_prefix",
    f"{_SAVER}.directory": "save_directory",
    f"{_SAVER}.save_checkpoint_steps": "save_steps",
    f"{_SAVER}.save_checkpoint_seconds": "save_seconds",
    f"{_SAVER}.keep_checkpoint_max": "save_total_limit",
    "callbacks.MFLossMonitor.per_print_times": "logging_steps",
    "parallel.strategy_ckpt_config.save_file": "strategy_ckpt_save_file",
    "metric.type": "metric_type",
    "train_dataset_task.type": "dataset_task",
    "train_dataset.data_loader.type": "dataset_type",
    "train_dataset.data_loader.dataset_dir": "train_dataset",
    "train_dataset.data_loader.shuffle": "shuffle",
    "train_dataset.input_columns": "train_dataset_in_columns",
    "train_dataset.output_columns": "train_dataset_out_columns",
    "train_dataset.drop_remainder": "dataloader_drop_last",
    "train_dataset.num_parallel_workers": "dataloader_num_workers",
    "eval_dataset.data_loader.dataset_dir": "eval_dataset",
    "eval_dataset.input_columns": "eval_dataset_in_columns",
    "eval_dataset.output_columns": "eval_dataset_out_columns",
    **{
        f"train_dataset.{name}": name
        for name in ("repeat", "python_multiprocessing", "numa_enable", "prefetch_size")
    },
}
_SAME_NAMES_IN = (
    *SECTIONS,
    *("context", "parallel", "parallel.parallel_optimizer_config"),
    *("moe_config", "recompute_config", _SCALER, _SAVER),
)


@dataclass(frozen=True)
class Defaults:
    """The defaults of the classes behind a YAML file, or those of TrainingArguments."""

    is_yaml: bool
    seed: int
    batch: int
    epochs: float
    save_steps: int


def defaults_for(source: Source) -> Defaults:
    if any(entry.key.partition(".")[0] in SECTIONS for entry in source.entries):
        return Defaults(is_yaml=True, seed=0, batch=1, epochs=1, save_steps=1)
    return Defaults(is_yaml=False, seed=42, batch=8, epochs=3, save_steps=500)


def entries(tree: Tree) -> Iterator[Entry]:
    tree = {key: _by_type(value) if "callbacks" in key else value for key, value in tree.items()}
    for key, value in leaves(tree):
        spelled = key.replace("CheckpointMointor", "CheckpointMonitor")  # As release 1.0 has it.
        section, _, last = spelled.rpartition(".")
        keeps_name = section in _SAME_NAMES_IN and last in fields_of("mindformers")
        yield Entry(key, _RENAMED.get(spelled, last if keeps_name else spelled), value)


def _by_type(callbacks: object) -> object:
    if not isinstance(callbacks, list) or not all(isinstance(c, dict) for c in callbacks):
        return callbacks
    return {str(callback.get("type")): callback for callback in callbacks}


# The model, the data and the task. MindSpore's networks and MindRecord files cannot be loaded.


_MODEL = "model.model_config."
_LORA = f"{_MODEL}pet_config."
_TEXT_FILES = (".json", ".jsonl", ".txt", ".csv", ".tsv", ".parquet")
_TEXT_TASKS = ("causallanguagemodel", "keywordgen", "text_generation")
_AUGMENTATIONS = {
    "RandomResizedCrop": "crop",
    "RandomCropDecodeResize": "crop",
    "RandomHorizontalFlip": "flip",
    "RandomVerticalFlip": "vertical_flip",
    "RandomRotation": "rotate",
    "RandomColorAdjust": "jitter",
}


def is_path(checkpoint: str) -> bool:
    """Whether a checkpoint is a path, and not the name of a model that mindformers downloads."""
    return "/" in checkpoint or checkpoint.endswith((".ckpt", ".safetensors", ".pt"))


def _convert_problem(source: Source, draft: Draft) -> None:
    hints = " ".join(source.text(name, "") for name in ("dataset_task", "trainer.type")).lower()
    is_text = any(word in hints for word in _TEXT_TASKS)
    _model(source, draft, is_text)
    if source.text("dataset_type", "") == "ImageFolderDataset":
        _images(source, draft)
    elif is_text or _is_text_file(source, "train_dataset"):
        _text(source, draft)
    else:
        draft.require("data", "Evenstep has no reader for the file's data set.")
    if source.text("run_mode", "train") in ("eval", "predict"):
        draft.lose("run_mode", "The experiment trains. evenstep eval and predict use its run.")


def _model(source: Source, draft: Draft, is_text: bool) -> None:
    names = ("resume_from_checkpoint", f"{_MODEL}checkpoint_name_or_path")
    weights = source.text(source.first(*names), None)
    family = source.text(f"{_MODEL}type", "")
    adapter = source.text(f"{_LORA}pet_type", "")
    is_lora = adapter == "lora"
    if adapter and not is_lora:
        draft.lose(f"{_LORA}pet_type", f"All weights are trained: {adapter} is not built in.")
    if is_lora or (is_text and weights):
        draft["model"] = "huggingface"
        why = f"The Hugging Face name or folder of the same weights as {weights or 'the base'}."
        draft.require("model.pretrained", why)
        if is_lora:
            draft["model.lora_rank"] = source.count(f"{_LORA}lora_rank", 8)
            draft["model.lora_alpha"] = source.number(f"{_LORA}lora_alpha", 16.0)
            draft["model.lora_dropout"] = source.number(f"{_LORA}lora_dropout", 0.01)
            draft.differ("LoRA adapts all linear layers. Name fewer in model.lora_modules.")
    elif family in ("LlamaConfig", "GPT2Config") or (
        not family and source.count("expert_num", 1) > 1
    ):
        set_gpt(draft, _shape(source, family) | _experts(source, draft))
    else:
        draft.require("model", "Evenstep cannot build a MindSpore network. Give a torch one.")


def _shape(source: Source, family: str) -> dict[str, object]:
    keys = {"layers": "num_layers", "heads": "num_heads", "width": "hidden_size"}
    keys |= {"kv_heads": "n_kv_heads", "feed_forward_width": "intermediate_size"}
    shape: dict[str, object] = {key: source.count(_MODEL + keys[key], None) for key in keys}
    if family != "LlamaConfig":
        return shape | {"bias": True, "dropout": source.number(f"{_MODEL}hidden_dropout_rate", 0.1)}
    if not shape["feed_forward_width"]:
        width = source.count(f"{_MODEL}hidden_size", 4096)
        wanted = int(int(source.number(f"{_MODEL}ffn_dim_multiplier", 1.0) * 4 * width) * 2 / 3)
        shape["feed_forward_width"] = wanted + -wanted % source.count(f"{_MODEL}multiple_of", 256)
    kinds = {"positions": "rotary", "norm": "rms", "feed_forward": "swiglu"}
    return shape | kinds | {"tie_embeddings": False}


def _experts(source: Source, draft: Draft) -> dict[str, object]:
    if (experts := source.count("expert_num", 1)) == 1:
        return {}
    draft.differ("Experts fill up within each sequence, so other tokens may be dropped.")
    capacity = source.number("capacity_factor", 1.05)
    return {
        "experts": experts,
        "top_k": source.count("num_experts_chosen", 1),
        "capacity_factor": capacity if capacity > 0 else "off",
        "aux_loss": source.number("aux_loss_factor", 0.05),
    }


def _is_text_file(source: Source, name: str) -> bool:
    return PurePosixPath(source.text(name, "")).suffix in _TEXT_FILES


def _text(source: Source, draft: Draft) -> None:
    draft["data"], draft["task"] = "text", "causal_lm"
    draft.offer("data.context", source.count(f"{_MODEL}seq_length", None))
    if not _is_text_file(source, "train_dataset"):
        draft.require("data.path", "Evenstep cannot read MindRecord. Give the texts themselves.")
    else:
        draft["data.path"] = source.text("train_dataset", None)
        if len(columns := source.words("train_dataset.data_loader.origin_columns")) == 2:
            draft["data.prompt"], draft["data.completion"] = columns
        draft.differ("Texts are tokenised by Evenstep, without the prompts that mindformers adds.")
    _validation(source, draft, _is_text_file(source, "eval_dataset"))


def _images(source: Source, draft: Draft) -> None:
    draft["data"], draft["task"] = "images", "classification"
    if folder := source.text("train_dataset", None):
        draft["data.path"] = folder
    else:
        draft.require("data.path", "The file names no folder.")
    _validation(source, draft, "eval_dataset" in source)
    size = source.first("runner_config.image_size", f"{_MODEL}image_size")
    draft["data.size"] = source.count(size, 224)
    steps = source.raw("train_dataset.transforms")
    names = (
        [str(s.get("type")) for s in steps if isinstance(s, dict)] if type(steps) is list else []
    )
    draft["data.augment"] = [*{_AUGMENTATIONS[n]: n for n in names if n in _AUGMENTATIONS}]
    draft["task.label_smoothing"] = source.number("train_dataset.mixup_op.label_smoothing", 0.0)
    draft.differ(
        "Images are scaled and normalised in Evenstep's way. Augmentation is only what "
        "data.augment lists, without mixup, erasing or RandAugment."
    )


def _validation(source: Source, draft: Draft, is_readable: bool) -> None:
    if is_readable:
        draft["data.val_path"] = source.text("eval_dataset", None)
    elif source.flag("do_eval") or source.text("evaluation_strategy", "no") != "no":
        draft.differ("Validation data is held out of the training data. See data.val_path.")
    else:
        draft["data.holdout"] = 0


# Evaluating, saving, resuming, logging and profiling.


_STRATEGIES = ("no", "steps", "epoch")


def _convert_intervals(source: Source, draft: Draft, defaults: Defaults) -> None:
    is_silent = source.choice("logging_strategy", _STRATEGIES, "steps") == "no"
    draft["log.every"] = None if is_silent else _steps(source, "logging_steps", 1)
    _evaluation(source, draft)
    _saving(source, draft, defaults)
    _resuming(source, draft)
    if source.flag("profile"):
        first = 0 if source.flag("init_start_profile") else source.integer("profile_start_step", 1)
        draft["inspect.profile"] = [first, source.integer("profile_end_step", 10)]
        draft["inspect.profile_memory"] = source.flag("profile_memory", True)


def _steps(source: Source, name: str, default: int) -> int | str | None:
    """Reads an interval. A fraction means what mindformers documents, though it converts none."""
    steps = source.number(name, float(default))
    return None if steps <= 0 else percent(steps) if steps < 1 else int(steps)


def _evaluation(source: Source, draft: Draft) -> None:
    strategy = source.choice("evaluation_strategy", _STRATEGIES, "no")
    draft["eval.every"] = None
    if strategy == "no" and not source.flag("do_eval"):
        why = "It has no effect, as in mindformers: do_eval is off."
        draft.remark(why, "eval_steps", "eval_epochs")
        return
    follows_log = strategy == "steps" and "eval_steps" not in source
    steps = draft["log.every"] if follows_log else _steps(source, "eval_steps", 100)
    count = source.positive("eval_epochs")
    sink = source.integer("sink_size", 2) if source.flag("sink_mode", True) else -1
    rounds = count and (count * sink if sink > 0 else epochs(count))
    draft["eval.every"] = steps if "eval_steps" in source and steps else rounds or steps
    if steps and rounds:
        draft.differ("Validation has one interval, where mindformers follows steps and epochs.")
    if count and sink > 0:
        draft.remark(f"In sink mode such an epoch is {sink} steps.", "eval_epochs")


def _saving(source: Source, draft: Draft, defaults: Defaults) -> None:
    draft["root"] = source.text("output_dir", "./output")
    strategy = source.choice("save_strategy", ("no", "steps", "seconds"), "steps")
    steps, seconds = (
        _steps(source, "save_steps", defaults.save_steps),
        source.positive("save_seconds"),
    )
    has_steps = steps and "save_steps" in source
    if seconds and (strategy == "seconds" or (defaults.is_yaml and not has_steps) or not steps):
        steps = f"{seconds}s"
    is_unsaved = defaults.is_yaml and "callbacks.CheckpointMonitor.type" not in source
    draft["checkpoint.every"] = None if strategy == "no" or is_unsaved else steps
    limit = source.integer("save_total_limit", 5)
    draft["checkpoint.keep"] = max(1, limit)
    if limit <= 0 and (minutes := source.positive("keep_checkpoint_per_n_minutes")):
        draft["checkpoint.keep_every"] = f"{minutes}min"
    if source.flag("save_trainable_params") and (limit > 1 or draft["checkpoint.keep_every"]):
        draft["checkpoint.older"] = "trainable"
    draft["checkpoint.prefix"] = file_name(source.text("save_prefix", "")) or None
    draft["checkpoint.folder"] = source.text("save_directory", None)
    if "async_save" in source:
        draft["checkpoint.background"] = source.flag("async_save")
    if "://" in (url := source.text("remote_save_url", "")):
        draft["checkpoint.copy_to"] = url.replace("obs://", "s3://")
        draft.uploads["checkpoint.copy_to"] = (
            f"The run will upload its folder to {draft['checkpoint.copy_to']} at each save. To "
            "upload nothing, set checkpoint.copy_to=null."
        )
        draft.assume("The store speaks S3. Its endpoint and keys come from the environment.")
    set_hub(source, draft, source.text("hub_model_id", None), private=False)


def _resuming(source: Source, draft: Draft) -> None:
    path = source.text("resume_from_checkpoint", "")
    if draft["model"] == "huggingface":
        if path and source.raw("resume_training"):
            draft.lose("resume_training", "The run starts at step 0, from model.pretrained.")
    elif is_path(path):
        set_start(draft, path, "all" if source.raw("resume_training") else ["model"])
    if not source.flag("ignore_data_skip"):
        draft.offer("train.skip", source.positive("data_skip_steps"))
    elif draft["init.load"] == "all":
        draft["train.skip"] = 0


# The global batch, the devices and how the model is spread over them.


_IS_SHARDED = {
    **dict.fromkeys(("0", "3", "data_parallel", "hybrid_parallel", "stand_alone"), False),
    **dict.fromkeys(("1", "2", "semi_auto_parallel", "auto_parallel"), True),
}
_DEGREES = ("data_parallel", "model_parallel", "pipeline_stage", "expert_parallel")
_FACTORS = ("gradient_accumulation_steps", "micro_batch_num", "micro_batch_interleave_num")
_CONTEXT = "parallel_config.context_parallel"


@dataclass(frozen=True)
class Batches:
    """What the other rules need to know of the batch."""

    scaled_by: int
    """What `lr_scale` takes for the batch: the devices times the loader's batch."""
    accumulates: bool = False


def _convert_layout(source: Source, draft: Draft, defaults: Defaults) -> Batches:
    draft["parallel"] = "ddp"
    micro = source.count(source.first("batch_size", "per_device_train_batch_size"), defaults.batch)
    is_parallel = source.flag("use_parallel") and not source.flag("use_cpu")
    if is_parallel and _IS_SHARDED[source.choice("parallel_mode", _IS_SHARDED, "1")]:
        batches = _sharded(source, draft, micro)
    else:
        batches = _plain(draft, micro, is_parallel)
        if is_parallel and draft["hardware.devices"] > 1 and not source.flag("gradients_mean"):
            draft.differ("The replicas' gradients are averaged, where mindformers adds them up.")
    draft.offer("hardware.eval_micro_batch_size", source.count("per_device_eval_batch_size", None))
    if source.raw("recompute"):
        draft["parallel.recompute"] = "full"
    elif source.raw("select_recompute"):
        draft["parallel.recompute"] = "selective"
    _hardware(source, draft)
    _compilation(source, draft)
    return batches


def _plain(draft: Draft, micro: int, is_parallel: bool) -> Batches:
    copies = device_count(draft, "The global batch grows with their number.") if is_parallel else 1
    devices = draft.given_devices or 1
    set_batch(draft, micro * copies, micro, devices, devices)
    why = "It has no effect, as in mindformers: that needs use_parallel and parallel_mode 1 or 2."
    draft.remark(why, *_DEGREES, *_FACTORS)
    return Batches(scaled_by=micro * copies)


def _sharded(source: Source, draft: Draft, micro: int) -> Batches:
    data, tensor, stages, expert = (source.count(name, 1) for name in _DEGREES)
    context = source.count(_CONTEXT, 1)
    stated = data * tensor * stages * context
    rounds = source.count("micro_batch_num" if stages > 1 else "gradient_accumulation_steps", 1)
    share = micro * rounds * source.count("micro_batch_interleave_num", 1)
    strategy = source.raw("dataset_strategy")
    is_full = source.flag("full_batch", True) and strategy in (None, "full_batch")
    # An explicit split of the inputs came with 1.5, which counts the replicas.
    counts_devices = not is_full and not isinstance(strategy, list)
    batch = share * (stated if counts_devices else data)
    if counts_devices and stated != data:
        draft.assume(
            f"Without full_batch, all {stated} devices count towards the global batch, as in "
            f"release 1.3. For 1.5, set train.batch_size={share * data}."
        )
    devices = draft.given_devices or stated
    set_batch(draft, batch, micro, devices, max(1, devices * data // stated))
    degrees = {"tensor": tensor, "pipeline": stages, "context": context, "expert": expert}
    for key, degree in degrees.items():
        draft[f"parallel.{key}"] = degree
    draft["parallel.sequence"] = tensor > 1 and source.flag("use_seq_parallel")
    if source.flag("enable_parallel_optimizer"):
        _shard_weights(source, draft, stages)
    if source.flag("only_save_strategy"):
        draft["inspect.sharding"] = draft["inspect.dry_run"] = True
    return Batches(stated * (batch if is_full else share), accumulates=rounds > 1 or stages > 1)


def _shard_weights(source: Source, draft: Draft, stages: int) -> None:
    size = source.positive("optimizer_weight_shard_size")
    draft["parallel"] = "hsdp" if size else "fsdp"
    draft.offer("parallel.shard_size", size)
    draft["parallel.reshard"] = source.flag("parallel_optimizer_comm_recompute")
    if stages == 1 and not source.flag("gradient_accumulation_shard"):
        draft["parallel.sync_gradients"] = "step"


def _hardware(source: Source, draft: Draft) -> None:
    target = source.choice("device_target", ("ascend", "gpu", "cpu"), "ascend")
    draft["hardware"] = "cpu" if source.flag("use_cpu") else target.replace("ascend", "auto")
    memory = source.text("max_device_memory", "1024GB")
    if memory != "1024GB" and draft["hardware"] != "cpu":
        draft["hardware.device_memory"] = memory.upper().removesuffix("B")
    workers = source.integer("dataloader_num_workers", 8)
    set_workers(draft, workers, source.positive("prefetch_size"))
    if workers and source.flag("auto_tune"):
        draft["hardware.tune_workers"] = source.positive("autotune_per_step") or 10
    if source.flag("numa_enable"):
        draft["hardware.pin"] = "numa"


def _compilation(source: Source, draft: Draft) -> None:
    """Decides on compiling. In torch, a graph without fused operators is no faster than eager."""
    is_graph = source.choice("mode", ("0", "1", "graph_mode", "pynative_mode"), "0")[0] in "0g"
    fuses, saves = source.flag("enable_graph_kernel"), bool(source.raw("save_graphs"))
    if is_graph and (fuses or saves):
        draft["compile.scope"], draft["inspect.graphs"] = "model", saves
        draft["compile.backend"] = "inductor" if fuses else "aot_eager"


# Length, optimizer, schedule and precision.


_UNCORRECTED = ("adamw", "fp32_adamw", "fused_adamw")
_OTHER_OPTIMIZERS = {"Momentum": "sgd", "SGD": "sgd", "Adam": "adam", "Adagrad": "adagrad"}
_SCHEDULES = {
    **dict.fromkeys(("constant", "constant_with_warmup", "constantwarmuplr"), "constant"),
    **dict.fromkeys(("linear", "linearwithwarmuplr"), "linear"),
    **dict.fromkeys(("cosine", "cosinewithwarmuplr"), "cosine"),
    **dict.fromkeys(("polynomial", "polynomialwithwarmuplr"), "polynomial"),
    "cosine_with_restarts": "cosine_with_restarts",
    "cosinewithrestartsandwarmuplr": "cosine_with_restarts",
}
_TYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


def _convert_optimization(
    source: Source, draft: Draft, defaults: Defaults, batches: Batches
) -> None:
    draft["seed"] = source.integer("seed", defaults.seed)
    _length(source, draft, defaults)
    _optimizer(source, draft, defaults)
    _rate(source, draft, defaults, batches)
    _schedule(source, draft, defaults)
    _precision(source, draft)
    clips = source.flag("use_clip_grad", batches.accumulates or not defaults.is_yaml)
    draft["train.clip_norm"] = source.number("max_grad_norm", 1.0) if clips else None


def _length(source: Source, draft: Draft, defaults: Defaults) -> None:
    count = source.number("num_train_epochs", defaults.epochs)
    draft["train.duration"] = epochs(count)
    if (repeat := source.integer("repeat", 1)) > 1:
        draft["train.epoch_length"] = epochs(repeat)
    elif repeat < 1:
        draft.require("train.duration", "The data repeats for ever, so give the steps.")
    draft["train.shuffle"] = source.flag("shuffle", True)
    draft["train.data_seed"] = source.integer("data_seed", None)
    draft["train.remainder"] = "drop" if source.flag("dataloader_drop_last", True) else "keep"
    if source.flag("sink_mode", True) and (sink := source.integer("sink_size", 2)) > 1:
        draft.differ(
            f"In sink mode mindformers rounds the run down to a multiple of {sink} steps, so this "
            f"one may be up to {sink - 1} longer."
        )
    if count % 1:
        draft.differ(
            "A fraction of an epoch is rounded up to a step, where mindformers rounds down."
        )


def _optimizer(source: Source, draft: Draft, defaults: Defaults) -> None:
    name = source.text("optim", "fp32_adamw")
    is_uncorrected = name in _UNCORRECTED or "AdamWeightDecay" in name
    others = {spelled.lower(): kind for spelled, kind in _OTHER_OPTIMIZERS.items()}
    kind = "adamw" if is_uncorrected or name == "AdamW" else others.get(name.lower())
    if not kind:
        kind = "adamw"
        draft.lose("optim", f"{name} is not built in, and AdamW stands in. See optimizer=custom.")
    draft["optimizer"] = kind
    draft["optimizer.weight_decay"] = source.number("weight_decay", 0.0)
    if kind == "sgd":
        draft["optimizer.momentum"] = source.number("optimizer.momentum", 0.0)
    elif kind != "adagrad":
        betas = [source.number("adam_beta1", 0.9), source.number("adam_beta2", 0.999)]
        draft["optimizer.betas"] = source.numbers("optimizer.betas") or betas
        eps = 1e-6 if is_uncorrected and defaults.is_yaml else 1e-8
        draft["optimizer.eps"] = source.number("adam_epsilon", eps)
        draft["optimizer.bias_correction"] = not is_uncorrected
    architecture = source.text("model.arch.type", "vit").lower()
    if source.flag("layer_scale") and architecture.startswith(("vit", "swin")):
        draft["optimizer.layer_decay"] = source.number("layer_decay", 0.65)
        if draft["optimizer.weight_decay"]:
            draft.differ(
                "Every layer's matrices are decayed. With layer_scale, a defect in mindformers "
                "1.3 and 1.5 leaves most of them out."
            )


def _rate(source: Source, draft: Draft, defaults: Defaults, batches: Batches) -> None:
    name = source.first("learning_rate", "optimizer.learning_rate")
    if defaults.is_yaml and name not in source:
        draft.require("optimizer.lr", "The file gives no rate.")
        return
    rate = source.number(name, 5e-5)
    if source.flag("lr_scale"):
        reference = source.count("lr_scale_factor", 256)
        draft.remark(f"The peak is {rate:g} × {batches.scaled_by} / {reference}.", "lr_scale")
        rate = rounded(rate * batches.scaled_by / reference)
    draft["optimizer.lr"] = rate


def _schedule(source: Source, draft: Draft, defaults: Defaults) -> None:
    name = source.text("lr_scheduler_type", "constant" if defaults.is_yaml else "cosine")
    horizon = source.positive("total_steps")
    if not (kind := _SCHEDULES.get(name.lower())):
        draft.require("scheduler", f"{name} is not built in. scheduler=phases may express it.")
        draft.lose("lr_scheduler_type", f"The schedule {name} is not carried over.")
    else:
        draft["scheduler"] = kind
    warmup = draft["scheduler.warmup"] = _warmup(source, draft, horizon)
    if warmup:
        draft["scheduler.start_lr"] = source.number("warmup_lr_init", 0.0)
    if kind in (None, "constant"):
        return
    draft["scheduler.horizon"] = horizon
    end = 1e-6 if not defaults.is_yaml else 1e-7 if kind == "polynomial" else 0.0
    draft["scheduler.end_lr"] = 0.0 if kind == "linear" else source.number("lr_end", end)
    if kind == "cosine":
        draft["scheduler.periods"] = source.number("lr_schedule.num_cycles", 0.5)
    elif kind == "cosine_with_restarts":
        draft["scheduler.cycles"] = source.count("lr_schedule.num_cycles", 1)
    elif kind == "polynomial":
        draft["scheduler.power"] = source.number("lr_schedule.power", 1.0)
    if kind != "linear" and (decay := source.positive("lr_schedule.decay_steps")):
        if kind == "polynomial" and isinstance(warmup, int):
            draft["scheduler.horizon"] = warmup + decay
        elif decay != horizon:
            draft.lose("lr_schedule.decay_steps", f"The decay is not cut off at step {decay:,}.")


def _warmup(source: Source, draft: Draft, horizon: int | None) -> int | str:
    rounding = "The warm-up is rounded up, and may be one step longer than in mindformers."
    if (share := source.number("warmup_ratio", None)) is not None:
        draft.remark(
            "warmup_ratio replaces it, as in mindformers.", "warmup_epochs", "warmup_steps"
        )
        if horizon or not share:
            return math.floor((horizon or 0) * share)
        draft.differ(rounding)
        return percent(share)
    if (count := source.number("warmup_epochs", None)) is not None:
        draft.remark("warmup_epochs replaces it, as in mindformers.", "warmup_steps")
        if count % 1:
            draft.differ(rounding)
        return epochs(count) if count else 0
    return source.integer("warmup_steps", 0)


def _precision(source: Source, draft: Draft) -> None:
    scaler = source.text("scale_sense", "DynamicLossScaleUpdateCell")
    is_dynamic = scaler.lower().startswith(("dynamic", "adaptive"))
    compute = source.choice("model.model_config.compute_dtype", _TYPES, None)
    if not compute:
        compute = "float16" if is_dynamic and "scale_sense" in source else "float32"
        draft.assume(f"precision={_TYPES[compute]}: the file leaves the type to the model's code.")
    draft["precision"] = _TYPES[compute]
    for key in ("param_init_type", "params_dtype"):  # Later releases have the second.
        if source.text(f"model.model_config.{key}", "float32") != "float32":
            draft.differ(f"The weights are held in fp32, and not in the 16 bits of {key}.")
    if compute != "float16":
        if is_dynamic and "scale_sense" in source:
            draft.differ(f"{compute} has no loss scale here, so no update is skipped on overflow.")
        return
    scale = source.number("loss_scale_value", 65536.0)
    if not is_dynamic:
        is_class = scaler.lower().startswith("fixed")
        draft["precision.loss_scale"] = scale if is_class else source.number("scale_sense", 1.0)
        return
    draft["precision.initial_scale"] = scale
    draft["precision.growth_factor"] = source.number("loss_scale_factor", 2.0)
    draft["precision.growth_interval"] = source.count("loss_scale_window", 1000)
    if scaler.lower().startswith("adaptive"):
        bounds = [source.count("min_scale_window", 20), source.count("max_scale_window", 1000)]
        draft["precision.adaptive_interval"] = bounds
    draft.differ("After an fp16 overflow the schedule moves on, where that of mindformers waits.")


__all__ = ["convert", "entries"]


def convert(source: Source, draft: Draft) -> None:
    defaults = defaults_for(source)
    _convert_problem(source, draft)
    batches = _convert_layout(source, draft, defaults)
    _convert_optimization(source, draft, defaults, batches)
    _convert_intervals(source, draft, defaults)
