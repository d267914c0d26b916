"""Length, data order, optimizer and precision."""

import re

from evenstep.errors import listing
from evenstep.importers.common import set_start
from evenstep.importers.draft import Draft, epochs
from evenstep.importers.source import Source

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


def convert(source: Source, draft: Draft) -> None:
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
