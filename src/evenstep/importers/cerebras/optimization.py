"""The optimizer and the precision."""

from evenstep.importers.cerebras.loop import target_device
from evenstep.importers.draft import Draft
from evenstep.importers.source import Source

_NUMBERS: dict[str, dict[str, float]] = {
    "sgd": {"momentum": 0.0, "dampening": 0.0},
    "adam": {"eps": 1e-6},
    "adamw": {"eps": 1e-6},
    "adagrad": {"lr_decay": 0.0, "initial_accumulator_value": 0.0, "eps": 1e-6},
    "rmsprop": {"alpha": 0.99, "eps": 1e-8, "momentum": 0.0},
    "adafactor": {},
    "lion": {},
}
"""The arguments that have torch's names, with Cerebras's defaults."""
_SWITCHES = {"sgd": "nesterov", "adam": "amsgrad", "adamw": "amsgrad", "rmsprop": "centered"}
_BETAS = {"adam": (0.9, 0.999), "adamw": (0.9, 0.999), "lion": (0.9, 0.99)}
_TYPES = {"float16": "fp16", "bfloat16": "bf16", "cbfloat16": "bf16"}


def convert(source: Source, draft: Draft) -> None:
    _optimizer(source, draft)
    _precision(source, draft)
    draft["train.clip_norm"] = source.number("optimizer.max_gradient_norm", None) or None
    if source.raw("optimizer.max_gradient_value"):
        draft.lose("optimizer.max_gradient_value", "Gradients are not clipped by value.")
    if source.raw("optimizer.adjust_learning_rate") or source.below("optimizer.adjust_learning"):
        draft.differ("All layers have the same rate. optimizer.groups can give them others.")
    if source.below("model.mup_base_"):
        draft.differ(
            "The model is not in muP, whose hidden layers take a fraction of the rate. Here all "
            "take the whole, so tune optimizer.lr again or lower theirs in optimizer.groups."
        )
    if source.below("sparsity") or source.below("init.sparsity"):
        draft.differ("The model is trained dense, without the file's sparsity.")
    if not source.flag("check_loss_values", True):
        draft.differ("A loss that is not finite always ends the run.")


def _optimizer(source: Source, draft: Draft) -> None:
    name = source.text("optimizer.optimizer_type", "")
    if (kind := name.lower()) not in _NUMBERS:
        kind = "adamw"
        what = f"{name} is not built in" if name else "The file names no optimizer"
        draft.lose("optimizer.optimizer_type", f"{what}, and AdamW stands in.")
    draft["optimizer"] = kind
    decay = source.first("optimizer.weight_decay", "optimizer.weight_decay_rate")
    draft["optimizer.weight_decay"] = source.number(decay, 0.0)
    if betas := _BETAS.get(kind):
        apart = [source.number(f"optimizer.beta{n}", beta) for n, beta in enumerate(betas, 1)]
        draft["optimizer.betas"] = source.numbers("optimizer.betas") or apart
    for key, default in _NUMBERS[kind].items():
        draft[f"optimizer.{key}"] = source.number(f"optimizer.{key}", default)
    if switch := _SWITCHES.get(kind):
        draft[f"optimizer.{switch}"] = source.flag(f"optimizer.{switch}")
    if kind in ("adam", "adamw"):
        draft["optimizer.bias_correction"] = source.flag("optimizer.correct_bias", True)
    if kind == "adafactor":
        draft.differ(
            "Adafactor is torch's: it always scales the rate by each parameter's root mean square, "
            "and caps it at one over the root of the step."
        )


def _precision(source: Source, draft: Draft) -> None:
    is_later = any(entry.key.startswith("trainer.init.precision.") for entry in source.entries)
    if not source.flag("model.mixed_precision", is_later):
        draft["precision"] = "fp32"
        return
    prefers_bf16 = source.flag("model.use_bfloat16", is_later)
    stated = source.choice("model.fp16_type", _TYPES, "bfloat16" if prefers_bf16 else "float16")
    draft["precision"] = "bf16" if target_device(source) == "cpu" else _TYPES[stated]
    if stated == "cbfloat16":
        draft.differ("cbfloat16 exists only on wafer-scale systems, and bf16 takes its place.")
    if not ("model.fp16_type" in source or "model.use_bfloat16" in source):
        draft.assume(f"The 16-bit type is {stated}. Some model families have another default.")
    draft["precision.reduced_sums"] = source.integer("precision_opt_level", 1) > 0
    if draft["precision"] != "fp16":
        return
    if source.text("optimizer.loss_scaling_factor", "").lower() != "dynamic":
        draft["precision.loss_scale"] = source.number("optimizer.loss_scaling_factor", 1.0)
        return
    draft.offer("precision.initial_scale", source.number("optimizer.initial_loss_scale", None))
    draft["precision.growth_interval"] = source.count("optimizer.steps_per_increase", 2000)
