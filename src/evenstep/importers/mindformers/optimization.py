"""Length, optimizer, schedule and precision."""

import math

from evenstep.importers.draft import Draft, epochs, percent, rounded
from evenstep.importers.mindformers.layout import Batches
from evenstep.importers.mindformers.names import Defaults
from evenstep.importers.source import Source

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


def convert(source: Source, draft: Draft, defaults: Defaults, batches: Batches) -> None:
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
