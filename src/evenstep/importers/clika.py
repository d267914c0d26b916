"""Imports CLIKA's YAML. Its model, data and optimizer are given in Python, not in the file."""

from collections.abc import Iterator

from evenstep.importers.draft import Draft, device_count, epochs, set_seed
from evenstep.importers.source import Entry, Source, Tree, leaves

SECTIONS = ("training_settings", "distributed_training_settings", "deployment_settings")

_TYPES = {
    **dict.fromkeys(("true", "float16", "fp16", "half", "torch.float16"), "fp16"),
    **dict.fromkeys(("bfloat16", "bf16", "torch.bfloat16"), "bf16"),
    **dict.fromkeys(("no", "false", "float32", "fp32", "torch.float32"), None),
}


def entries(tree: Tree) -> Iterator[Entry]:
    for key, value in leaves(tree):
        name = key.removeprefix("training_settings.").removeprefix(f"{SECTIONS[1]}.")
        yield Entry(key, name, value)


def convert(source: Source, draft: Draft) -> None:
    set_seed(source, draft, "random_seed")
    _left_to_python(source, draft)
    _length(source, draft)
    _optimization(source, draft)
    _intervals(source, draft)
    _layout(source, draft)
    if source.below("global_") or source.below("layer_settings"):
        draft.differ(
            "The model is trained as it is, without CLIKA's quantisation, pruning or LoRA."
        )


def _with_default(source: Source, name: str, default: int) -> int | None:
    return source.positive(name) if name in source or source.is_null(name) else default


def _left_to_python(source: Source, draft: Draft) -> None:
    is_new = source.flag("is_training_from_scratch")
    start = "It starts untrained." if is_new else "Give its trained weights with init.path."
    draft.require("model", f"CLIKA takes it in Python. {start}")
    draft.require("data", "CLIKA takes the loaders in Python.")
    factor = source.count("grads_acc_steps", 1)
    draft.require("train.batch_size", f"The loader's batch × {factor} (grads_acc_steps) × devices.")
    draft.require("optimizer.lr", "CLIKA takes the optimizer in Python. Choose optimizer= too.")
    if factor > 1:
        draft.assume(
            "CLIKA's steps are optimizer steps, not micro-steps; it does not document which. Set "
            "hardware.micro_batch_size to the loader's batch."
        )


def _length(source: Source, draft: Draft) -> None:
    if count := source.count("num_epochs", None):
        draft["train.duration"] = epochs(count)
    else:
        draft.require("train.duration", "The file has no num_epochs.")
    if length := _with_default(source, "steps_per_epoch", 1000):
        draft["train.epoch_length"] = length
        draft["train.restart_data"] = source.flag("reset_train_data")
    draft["train.calibrate"] = _with_default(source, "stats_steps", 20)


def _optimization(source: Source, draft: Draft) -> None:
    draft["scheduler"] = "constant"
    rounds = source.positive("lr_warmup_epochs") or 0
    draft["scheduler.warmup"] = rounds and rounds * source.count("lr_warmup_steps_per_epoch", 500)
    if rounds:
        draft.assume(
            "The warm-up is a straight line from 0 and part of the run, and the rate is constant "
            "afterwards. CLIKA documents neither."
        )
    draft["train.clip_norm"] = source.number("clip_grad_norm_val", None) or None
    if draft["train.clip_norm"]:
        is_max = source.text("clip_grad_norm_type", "").lower() in ("inf", "infinity")
        draft["train.clip_norm_type"] = "inf" if is_max else source.number("clip_grad_norm_type", 2)
    compute = _TYPES[source.choice("amp_dtype", _TYPES, "no")]
    weights = _TYPES[source.choice("weights_dtype", _TYPES, "no")]
    draft["precision"] = f"{weights}_weights" if weights else compute or "fp32"
    if weights:
        draft.differ("Updates go to an fp32 copy of the weights; see precision.master_weights.")
    if weights and compute not in (None, weights):
        draft.lose("amp_dtype", f"The arithmetic is in the weights' {weights}, not in {compute}.")


def _intervals(source: Source, draft: Draft) -> None:
    draft["eval.every"] = epochs(1)
    draft["eval.at_start"] = not source.flag("skip_initial_eval", True)
    if batches := source.positive("evaluation_steps"):
        draft.require("eval.max_samples", f"{batches:,} (evaluation_steps) × the loader's batch.")
        draft["eval.rotate"] = not source.flag("reset_eval_data", True)
    saving = _with_default(source, "save_interval", 1)
    draft["checkpoint.every"] = epochs(saving) if saving else None
    draft["checkpoint.keep"] = None
    draft["log.every"] = _with_default(source, "print_interval", 100)
    draft["log.window"] = source.positive("print_ma_window_size") or 50


def _layout(source: Source, draft: Draft) -> None:
    if source.flag("multi_gpu"):
        draft["hardware.devices"] = device_count(draft, "CLIKA takes all GPUs that it sees.")
    else:
        draft["hardware.devices"] = draft.given_devices or 1
    offloads = source.flag("params_offloading")
    draft["parallel"] = "fsdp" if source.flag("use_sharding") or offloads else "ddp"
    draft.offer("parallel.offload_parameters", offloads or None)
    draft["parallel.offload_activations"] = source.flag("activations_offloading")
