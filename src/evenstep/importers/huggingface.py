"""Imports Hugging Face's TrainingArguments of 4.x and 5.x, with the usual scripts' keys."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path, PurePosixPath

from evenstep.config.data import HUB
from evenstep.errors import UsageError, listing
from evenstep.importers.draft import (
    LOG_LEVELS,
    Draft,
    device_count,
    epochs,
    percent,
    rounded,
    set_batch,
    set_hub,
    set_start,
    set_workers,
)
from evenstep.importers.source import Entry, Source, Tree, read_tree

# The warm-up and the schedule.


_KINDS = {
    **{name: name for name in ("constant", "linear", "cosine", "polynomial", "inverse_sqrt")},
    "constant_with_warmup": "constant",
    "cosine_with_restarts": "cosine_with_restarts",
    "cosine_with_min_lr": "cosine",
    "cosine_warmup_with_min_lr": "cosine",
    "warmup_stable_decay": "wsd",
    "reduce_lr_on_plateau": "plateau",
    "greedy": "plateau",
}
_SHAPES = {"linear": "linear", "cosine": "cosine", "1-sqrt": "sqrt"}
_WITHOUT_WARMUP = ("constant", "reduce_lr_on_plateau", "greedy")


def share_of_run(share: float, draft: Draft) -> int | str:
    """Returns a share of the run as the Trainer rounds it, for which 7% of 100 steps is 8."""
    if not isinstance(steps := draft["train.duration"], int):
        return percent(share)
    return math.ceil(steps * share) if _rounds_further(share, steps) else percent(share)


def _rounds_further(share: float, steps: int) -> bool:
    return math.ceil(steps * share) != math.ceil(steps * Fraction(repr(share)))


def _convert_schedule(source: Source, draft: Draft) -> None:
    name = source.choice("lr_scheduler_type", _KINDS, "linear")
    options = source.options("lr_scheduler_kwargs")
    draft["scheduler"] = _KINDS[name]
    if name in _WITHOUT_WARMUP:
        draft["scheduler.warmup"] = 0
        why = f"It has no effect, as in the Trainer: the schedule {name} ignores the warm-up."
        draft.remark(why, "warmup_steps", "warmup_ratio")
    else:
        draft["scheduler.warmup"] = _warmup(source, draft)
    match _KINDS[name]:
        case "linear":
            draft["scheduler.end_lr"] = 0.0
        case "cosine":
            _cosine(name, options, draft)
        case "cosine_with_restarts":
            draft["scheduler.cycles"] = options.count("num_cycles", 1)
        case "polynomial":
            draft["scheduler.power"] = options.number("power", 1.0)
            draft["scheduler.end_lr"] = options.number("lr_end", 1e-7)
        case "inverse_sqrt":
            draft["scheduler.timescale"] = options.count("timescale", None)
        case "wsd":
            _stable_then_decay(options, draft)
        case "plateau":
            _plateau(name, options, draft)
    if left := options.unused():
        draft.differ(f"Of lr_scheduler_kwargs, these are left out: {listing(left)}.")


def _warmup(source: Source, draft: Draft) -> int | str:
    steps = source.number("warmup_steps", 0.0)
    if steps:
        draft.remark("warmup_steps replaces it, as in the Trainer.", "warmup_ratio")
    if steps >= 1:
        return int(steps)
    if not (share := steps or source.number("warmup_ratio", 0.0)):
        return 0
    if not 0 < share <= 1:
        source.refuse(
            "warmup_steps" if steps else "warmup_ratio", "it cannot be a share of the run"
        )
    unit = Fraction(repr(share)).denominator
    lengths = (n for n in range(unit, 1000 * unit, unit) if _rounds_further(share, n))
    if isinstance(draft["train.duration"], str) and (length := next(lengths, None)):
        draft.differ(
            f"For some lengths of the run, such as {length:,} steps, the Trainer's floating-point "
            "rounding makes its warm-up one step longer."
        )
    return share_of_run(share, draft)


def _cosine(name: str, options: Source, draft: Draft) -> None:
    draft["scheduler.periods"] = options.number("num_cycles", 0.5)
    draft["scheduler.end_lr"] = 0.0
    if name == "cosine":
        return
    if ("min_lr" in options) == ("min_lr_rate" in options):
        options.refuse("lr_scheduler_kwargs", f"{name} needs one of min_lr and min_lr_rate")
    relative = rounded(options.number("min_lr_rate", 0.0) * draft["optimizer.lr"])
    draft["scheduler.end_lr"] = options.number("min_lr", relative)
    if name == "cosine_warmup_with_min_lr":
        if draft["scheduler.warmup"] and (start := options.number("warmup_lr_rate", None)):
            draft["scheduler.start_lr"] = percent(start)
        draft.differ(f"The Trainer's {name} is one step ahead of this schedule.")


def _stable_then_decay(options: Source, draft: Draft) -> None:
    if not (decay := options.count("num_decay_steps", None)):
        options.refuse("lr_scheduler_kwargs", "warmup_stable_decay needs num_decay_steps")
    floor = rounded(options.number("min_lr_ratio", 0.0) * draft["optimizer.lr"])
    shape = _SHAPES[options.choice("decay_type", _SHAPES, "cosine")]
    if draft["scheduler.warmup"]:
        draft["scheduler.start_lr"] = floor
    if options.choice("warmup_type", _SHAPES, "linear") != "linear":
        draft.differ("The warm-up is a straight line, whatever warmup_type says.")
    if (stable := options.integer("num_stable_steps", None)) is None:
        draft["scheduler.decay"], draft["scheduler.shape"] = decay, shape
        draft["scheduler.end_lr"] = floor
    else:
        last = {"duration": decay, "end_lr": floor, "shape": shape}
        draft["scheduler"] = "phases"
        draft["scheduler.phases"] = [{"duration": stable}, last] if stable else [last]


def _plateau(name: str, options: Source, draft: Draft) -> None:
    if name == "greedy":
        draft.lose(
            "lr_scheduler_type", "The rate drops on a plateau, but unlike greedy never rises."
        )
    for key in ("factor", "threshold"):
        draft.offer(f"scheduler.{key}", options.number(key, None))
    for key in ("patience", "cooldown"):
        draft.offer(f"scheduler.{key}", options.integer(key, None))
    draft["scheduler.end_lr"] = options.number("min_lr", 0.0)
    mode = options.choice("mode", ("min", "max"), "min")
    if draft["eval.mode"] or mode == "max":
        draft["eval.mode"] = mode


# Evaluating, saving, pushing and logging.


_STRATEGIES = ("no", "steps", "epoch")
_METRICS = ("loss", "accuracy", "perplexity", "f1")
_LACKS = {"causal_lm": "f1", "classification": "perplexity"}


def _convert_intervals(source: Source, draft: Draft) -> None:
    _evaluation(source, draft)
    _saving(source, draft)
    _logging(source, draft)
    _trackers(source, draft)


def _interval(source: Source, draft: Draft, strategy: str, name: str) -> int | str | None:
    if strategy != "steps":
        return epochs(1) if strategy == "epoch" else None
    steps = source.number(name, 500.0)
    return None if steps <= 0 else share_of_run(steps, draft) if steps < 1 else int(steps)


def _evaluation(source: Source, draft: Draft) -> None:
    name = source.first("eval_strategy", "evaluation_strategy")
    strategy = source.choice(name, _STRATEGIES, "no")
    steps = "eval_steps" if source.number("eval_steps", 0) else "logging_steps"
    draft["eval.every"] = _interval(source, draft, strategy, steps)
    if draft["eval.every"] and (delay := source.number("eval_delay", 0)):
        draft["eval.after"] = epochs(delay) if strategy == "epoch" else -int(-delay // 1)
    draft["eval.at_start"] = source.flag("eval_on_start")
    metric = source.text("metric_for_best_model", "loss").removeprefix("eval_")
    is_higher = source.flag("greater_is_better", not metric.endswith("loss"))
    if metric not in _METRICS or metric == _LACKS.get(draft["task"]):
        draft.lose(
            "metric_for_best_model",
            f"The best checkpoint is chosen by the loss: {metric} is the script's own metric. Add "
            "it with task=custom and task.metrics, and name it in eval.metric.",
        )
    elif metric != "loss" or is_higher:
        draft["eval.metric"], draft["eval.mode"] = f"val/{metric}", "max" if is_higher else "min"
        if metric == "f1":
            draft.differ("F1 is the macro average, also for two classes. The script's may not be.")
    if source.flag("load_best_model_at_end"):
        draft.differ(
            "model.safetensors holds the last weights. The best checkpoint is kept too, and "
            "eval, predict and export take it with --best."
        )


def _saving(source: Source, draft: Draft) -> None:
    draft["root"] = source.text("output_dir", "trainer_output")
    strategy = source.choice("save_strategy", (*_STRATEGIES, "best"), "steps")
    draft["checkpoint.every"] = _interval(source, draft, strategy, "save_steps")
    draft["checkpoint.keep"] = source.positive("save_total_limit")
    if source.flag("save_only_model") and draft["checkpoint.keep"] != 1:
        draft["checkpoint.older"] = "weights"
    parts = (source.text(f"push_to_hub_{part}", None) for part in ("organization", "model_id"))
    owner, model = parts
    if owner:
        model = f"{owner}/{model or draft['root'].rstrip('/').rpartition('/')[2]}"
    set_hub(source, draft, source.text("hub_model_id", model), private=True)
    if draft["hub.repo"]:
        draft.offer("hub.revision", source.text("hub_revision", None))
        if "hub_private_repo" not in source:
            draft.assume("A new repository is private. The Trainer leaves that to the Hub.")


def _logging(source: Source, draft: Draft) -> None:
    strategy = source.choice("logging_strategy", _STRATEGIES, "steps")
    draft["log.every"] = _interval(source, draft, strategy, "logging_steps")
    if draft["log.every"] != 1:
        draft.differ("A logged loss is that of one step, not the mean since the last log.")
    for key, name in (("log.level", "log_level"), ("log.rank_level", "log_level_replica")):
        draft.offer(key, LOG_LEVELS.get(source.choice(name, [*LOG_LEVELS, "passive"], "passive")))
    if "underflow_overflow" in source.words("debug"):
        draft["inspect.summaries"], draft["inspect.every"] = ["activations", "weights"], 1


def _trackers(source: Source, draft: Draft) -> None:
    trackers = {word.lower() for word in source.words("report_to")}
    is_stated = "report_to" in source
    if trackers & {"tensorboard", "all"} or (not is_stated and "logging_dir" in source):
        draft["log.tensorboard"] = source.text("logging_dir", True)
    if others := sorted(trackers - {"wandb", "tensorboard", "all", "none", "no"}):
        draft.remark(f"The metrics go to metrics.jsonl, and not to {listing(others)}.", "report_to")
    draft["wandb"] = "disabled" if is_stated and not trackers & {"wandb", "all"} else "auto"
    if draft["wandb"] == "disabled":
        return
    draft.offer("wandb.name", source.text("run_name", None))
    draft.offer("wandb.project", source.text(source.first("wandb_project", "project"), None))
    draft.offer("wandb.entity", source.text("wandb_entity", None))


# The global batch, the devices and how the model is spread over them.


_FSDP_WORDS = {
    **dict.fromkeys(("true", "full_shard", "shard_grad_op", "auto_wrap", "offload"), "fsdp"),
    **dict.fromkeys(("hybrid_shard", "hybrid_shard_zero2"), "hsdp"),
    **dict.fromkeys(("no", "false", "no_shard"), "ddp"),
}


def _convert_layout(source: Source, draft: Draft) -> None:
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
    """Returns a config that is inline or in a file, or None if the file cannot be read.

    The Trainer looks for the file in the working folder.
    """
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


# Length, data order, optimizer and precision.


_FAMILIES = {
    "schedule_free_adamw": "schedule_free_adamw",
    r"(paged_)?adamw(_(hf|torch|apex|bnb|anyprecision|8bit|32bit)\w*)?": "adamw",
    r"(paged_)?lion_(8|32)bit|lion": "lion",
    r"rmsprop(_bnb\w*)?": "rmsprop",
    **{name: name for name in ("sgd", "adagrad", "adafactor")},
}
_APEX_LEVELS = {"o0": "fp32", "o1": "fp16", "o2": "fp16_weights", "o3": "fp16_weights"}
_SAMPLERS = ("random", "sequential", "group_by_length", "batch_rebalance")
_NUMERIC_OPTIONS = {
    "sgd": ("momentum", "dampening"),
    "adagrad": ("lr_decay", "eps"),
    "rmsprop": ("momentum", "alpha", "eps"),
    "schedule_free_adamw": ("r", "weight_lr_power"),
}
_SWITCHES = {"sgd": ("nesterov",), "rmsprop": ("centered",)}


def _convert_optimization(source: Source, draft: Draft) -> None:
    draft["seed"] = source.integer("seed", 42)
    _length(source, draft)
    _order(source, draft)
    _optimizer(source, draft)
    _precision(source, draft)
    bound = 0 if source.is_null("max_grad_norm") else source.number("max_grad_norm", 1.0)
    draft["train.clip_norm"] = bound if bound > 0 else None
    draft["task.label_smoothing"] = source.number("label_smoothing_factor", 0.0)
    if not source.flag("average_tokens_across_devices", True):
        draft.differ("The loss is the mean over the tokens of all devices, not a mean of means.")
    if source.integer("past_index", -1) >= 0:
        draft.lose("past_index", "No model output is fed back into the next step.")
    resumed = source.text("resume_from_checkpoint", "no")
    if resumed.lower() not in ("true", "no", "false"):
        set_start(draft, resumed, "all")
        if source.flag("ignore_data_skip"):
            draft["train.skip"] = 0


def _length(source: Source, draft: Draft) -> None:
    if steps := source.positive("max_steps"):
        draft["train.duration"] = steps
        draft.remark("max_steps replaces it, as in the Trainer.", "num_train_epochs")
    else:
        draft["train.duration"] = epochs(source.number("num_train_epochs", 3))
        draft.remark("Unset, so num_train_epochs holds.", "max_steps")


def _order(source: Source, draft: Draft) -> None:
    draft["train.data_seed"] = source.integer("data_seed", None)
    draft["train.remainder"] = "drop" if source.flag("dataloader_drop_last") else "keep"
    if draft["train.remainder"] == "drop":
        draft.differ("Evaluation counts every sample, where dataloader_drop_last drops some.")
    sampler = source.choice("train_sampling_strategy", _SAMPLERS, "random")
    draft["train.shuffle"] = sampler != "sequential"
    ungrouped = "Batches are drawn at random, and are not grouped by length."
    if sampler in _SAMPLERS[2:]:
        draft.lose("train_sampling_strategy", ungrouped)
    elif source.flag("group_by_length"):
        draft.lose("group_by_length", ungrouped)


def _optimizer(source: Source, draft: Draft) -> None:
    name = "adafactor" if source.flag("adafactor") else source.text("optim", "adamw_torch").lower()
    kind = next((kind for names, kind in _FAMILIES.items() if re.fullmatch(names, name)), None)
    if not kind:
        kind = "adamw"
        draft.lose("optim", f"{name} is not built in, and AdamW stands in. See optimizer=custom.")
    elif re.search(r"[48]bit|bnb|anyprecision", name) and "32bit" not in name:
        draft.differ(f"The optimizer's state has full precision, unlike that of {name}.")
    draft["optimizer"] = kind
    draft["optimizer.lr"] = source.number("learning_rate", 5e-5)
    draft["optimizer.weight_decay"] = source.number("weight_decay", 0.0)
    if kind in ("adamw", "lion", "schedule_free_adamw"):
        betas = [source.number("adam_beta1", 0.9), source.number("adam_beta2", 0.999)]
        draft["optimizer.betas"] = betas
    if kind in ("adamw", "schedule_free_adamw"):
        draft["optimizer.eps"] = source.number("adam_epsilon", 1e-8)
    if kind == "adafactor":
        draft.differ(
            "Adafactor multiplies the rate by each parameter's root mean square, which the "
            "Trainer turns off. Tune optimizer.lr again."
        )
    if draft["optimizer.weight_decay"]:
        draft.differ(
            "All biases, norms and other vectors are exempt from weight decay. The Trainer goes "
            "by names, and so decays some, such as a batch norm called bn1."
        )
    _options(source, draft, kind)


def _options(source: Source, draft: Draft, kind: str) -> None:
    pairs = (pair.partition("=") for pair in source.text("optim_args", "").split(","))
    options = source.part("optim_args", {key.strip(): value.strip() for key, _, value in pairs})
    for key in _NUMERIC_OPTIONS.get(kind, ()):
        draft.offer(f"optimizer.{key}", options.number(key, None))
    for key in _SWITCHES.get(kind, ()):
        draft[f"optimizer.{key}"] = options.flag(key)
    if left := options.unused():
        draft.lose("optim_args", f"Of optim_args, {kind} does not take: {listing(left)}.")


def _precision(source: Source, draft: Draft) -> None:
    bf16, fp16, tf32 = (source.flag(name) for name in ("bf16", "fp16", "tf32"))
    if bf16 and fp16:
        source.refuse("fp16", "bf16 is set too. Keep one of the two")
    kind = "bf16" if bf16 or source.flag("pure_bf16") else "fp16" if fp16 else "fp32"
    backend = source.text(source.first("half_precision_backend", "fp16_backend"), "auto")
    level = source.choice("fp16_opt_level", _APEX_LEVELS, "o1")
    if fp16 and backend == "apex":
        kind = _APEX_LEVELS[level]
    draft["precision"] = "tf32" if kind == "fp32" and tf32 else kind
    if kind != "fp32":
        draft["precision.tf32"] = tf32
    draft["precision.deterministic"] = source.flag("full_determinism")
    if kind.startswith("fp16"):
        draft.differ("After an fp16 overflow the schedule moves on, where the Trainer's waits.")
    loaded_as = source.text(source.first("torch_dtype", "dtype"), "")
    if "16" in loaded_as or source.flag("pure_bf16"):
        half = (
            "fp16" if loaded_as.endswith(("fp16", ".float16")) or loaded_as == "float16" else "bf16"
        )
        draft.differ(
            f"The script holds the weights in {half}, and here they are fp32. "
            f"precision={half}_weights holds them in 16 bits."
        )


# The model and the data, under the names that the usual training scripts give them.


_MODEL = ("model_name_or_path", "model_id", "model_name", "base_model")
_DATASET = ("dataset_name", "dataset_id_or_path", "train_file", "data_path", "dataset_path")
_CONTEXT = ("max_length", "max_seq_length", "cutoff_len", "block_size", "model_max_length")
_FILES = (".json", ".jsonl", ".txt", ".csv", ".tsv", ".parquet", ".gz", ".zst", ".xlsx")
_OTHER_OBJECTIVES = {
    "mlm_probability": "masked tokens",
    **dict.fromkeys(("beta", "pref_beta", "max_prompt_length"), "preferences or rewards"),
    **dict.fromkeys(("reward_funcs", "num_generations"), "rewards"),
    **dict.fromkeys(("predict_with_generate", "source_lang"), "an encoder and a decoder"),
}


def _convert_script(source: Source, draft: Draft) -> None:
    _model(source, draft)
    _data(source, draft)
    _task(source, draft)
    if not source.flag("do_train", not source.flag("do_predict")):
        draft.differ(
            "The experiment trains, although do_train is not on. evenstep eval and predict use "
            "its run."
        )
    for name in ("load_in_4bit", "load_in_8bit", "quantization_bit"):
        if source.raw(name):
            draft.lose(name, "The pretrained weights are not quantised, and take more memory.")
    if source.raw("chat_template") or source.raw("template"):
        draft.differ("Chats are written with the tokenizer's own template, not with the file's.")


def _model(source: Source, draft: Draft) -> None:
    name = source.text(source.first(*_MODEL), None)
    noise = source.number("neftune_noise_alpha", None)
    rank = source.first("lora_r", "lora_rank")
    # LLaMA-Factory, whose files have a stage and a template, trains adapters by default.
    adapts = source.positive(rank) or ("stage" in source and "template" in source)
    method = source.text("finetuning_type", "lora" if adapts else "full")
    if method not in ("lora", "full"):
        draft.lose(
            "finetuning_type",
            f"All weights are trained: {method} is not carried over. See optimizer.freeze.",
        )
    is_lora = source.flag(source.first("use_peft", "use_lora"), method == "lora")
    if not (name or noise or is_lora):
        draft.require("model", "The file names none: the calling script builds it.")
        return
    draft["model"] = "huggingface"
    if name:
        revision = source.text("model_revision", "main")
        draft["model.pretrained"] = name if revision == "main" else f"{name}@{revision}"
    else:
        draft.require("model.pretrained", "The file names no model.")
    draft.offer("model.embedding_noise", noise)
    if is_lora:
        _lora(source, draft, rank)


def _lora(source: Source, draft: Draft, rank: str) -> None:
    is_trl = "use_peft" in source
    draft["model.lora_rank"] = source.count(rank, 16 if is_trl else 8)
    draft.offer("model.lora_alpha", source.number("lora_alpha", 32 if is_trl else None))
    draft["model.lora_dropout"] = source.number("lora_dropout", 0.05 if is_trl else 0.0)
    modules = source.words(source.first("lora_target_modules", "lora_target", "target_modules"))
    draft["model.lora_modules"] = [name for name in modules if name not in ("all", "all-linear")]
    if not modules:
        draft.assume("LoRA adapts all linear layers but the head. The file names none.")
    if source.raw("lora_modules_to_save"):
        draft.lose("lora_modules_to_save", "Only the adapters are trained, and no whole module.")


def _data(source: Source, draft: Draft) -> None:
    key = source.first(*_DATASET)
    name = source.text(key, None) if isinstance(source.raw(key), str) else None
    context = source.positive(source.first(*_CONTEXT))
    if not (name or context or draft["model"] == "huggingface"):
        draft.require("data", "The file names none: the calling script loads it.")
        return
    draft["data"] = "text"
    if not name:
        draft.require("data.path", "The script finds its data by its own rules. Give the files.")
    elif key in _DATASET[2:] or name[0] in "./~" or PurePosixPath(name).suffix in _FILES:
        draft["data.path"] = name
        draft.offer("data.val_path", source.text("validation_file", None))
        draft.offer("data.test_path", source.text("test_file", None))
    else:
        subset = source.text(source.first("dataset_config_name", "dataset_config"), None)
        dataset = HUB + name + (f":{subset}" if subset else "")
        split = source.text("dataset_train_split", None)
        draft["data.path"] = dataset + (f"@{split}" if split else "")
        if split := source.text("dataset_test_split", None):
            draft["data.val_path"] = f"{dataset}@{split}"
    draft.offer("data.context", context)
    if not context:
        draft.assume("data.context is Evenstep's default: the file gives no sequence length.")
    tokenizer = source.first("tokenizer_name_or_path", "tokenizer_name")
    draft.offer("data.tokenizer", source.text(tokenizer, None))
    draft.offer("data.column", source.text("dataset_text_field", None))
    if "packing" in source:
        draft["data.pack"] = source.flag("packing")
    if source.flag("streaming"):
        draft["data.stream"] = True
    if not draft["data.val_path"]:
        _holdout(source, draft)


def _holdout(source: Source, draft: Draft) -> None:
    share = source.number("validation_split_percentage", 0) / 100
    strategy = source.text(source.first("eval_strategy", "evaluation_strategy"), "no")
    if size := source.number("val_size", share):
        draft["data.holdout"] = size
    elif strategy == "no" and not (source.flag("do_eval") or source.flag("eval_on_start")):
        draft["data.holdout"] = 0
    else:
        draft.differ(
            "Validation data is held out of the training data, which shortens an epoch. Name the "
            "script's own in data.val_path."
        )


def _task(source: Source, draft: Draft) -> None:
    if draft["model"] != "huggingface":
        return
    classifies = "task_name" in source or "num_labels" in source
    draft["task"] = "classification" if classifies else "causal_lm"
    draft.assume(f"task={draft['task']}: the loss is the script's choice, not an argument.")
    objectives = {text: name for name, text in _OTHER_OBJECTIVES.items() if name in source}
    if (stage := source.text("stage", "sft")) not in ("sft", "pt"):
        objectives[f"the objective {stage}"] = "stage"
    for text, name in objectives.items():
        draft.lose(name, f"The script trains with {text}, which needs task=custom and own data.")


_SECTIONS = [
    f"{part}_{ending}"
    for part in ("training", "trainer", "model", "data", "script")
    for ending in ("args", "arguments")
]
"""Some scripts keep each of their argument classes under a key of its own."""


def entries(tree: Tree) -> Iterator[Entry]:
    for key, value in tree.items():
        if key in _SECTIONS and isinstance(value, dict):
            yield from (Entry(f"{key}.{name}", name, item) for name, item in value.items())
        else:
            yield Entry(key, key, value)


def convert(source: Source, draft: Draft) -> None:
    _convert_script(source, draft)
    _convert_optimization(source, draft)
    _convert_layout(source, draft)
    _convert_intervals(source, draft)
    _convert_schedule(source, draft)
