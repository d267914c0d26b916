"""The batch, the length and the intervals."""

from evenstep.errors import listing
from evenstep.importers.common import (
    LOG_LEVELS,
    device_count,
    set_batch,
    set_seed,
    set_start,
    set_workers,
)
from evenstep.importers.draft import Draft, epochs, percent
from evenstep.importers.source import Source

_PARTS = {
    "model": "model",
    **dict.fromkeys(("optimizer", "grad_scaler"), "optimizer"),
    **dict.fromkeys(("global_step", "dataloader", "lr_scheduler"), "progress"),
    "sparsity": None,
}


def target_device(source: Source) -> str:
    return source.choice("target_device", ("csx", "gpu", "cpu"), "csx")


def convert(source: Source, draft: Draft) -> None:
    set_seed(source, draft, "seed")
    accumulation = _batch(source, draft)
    _length(source, draft, accumulation)
    _data_order(source, draft)
    _evaluation(source, draft)
    _saving(source, draft)
    _inspection(source, draft)


def _batch(source: Source, draft: Draft) -> int:
    """Returns the loader batches in a step."""
    batch = source.count("train_input.batch_size", None)
    if target_device(source) == "csx":
        if "target_device" not in source:
            draft.assume(
                "The file is for wafer-scale systems, where train_input.batch_size is the global "
                "batch. For the rules of GPUs, add target_device: GPU to its runconfig."
            )
        stated = draft.given_devices or source.count("num_csx", None)
        devices = stated or device_count(draft, "The global batch does not depend on it.")
        tile = source.raw("train_input.micro_batch_size")
        micro = source.count("train_input.micro_batch_size", None) if type(tile) is int else None
        accumulation = copies = 1
    else:
        is_spread = source.flag("enable_distributed")
        copies = device_count(draft, "The global batch grows with them.") if is_spread else 1
        devices, micro = draft.given_devices or 1, batch
        accumulation = source.count("optimizer.grad_accum_steps", 1)
    if batch:
        set_batch(draft, batch * copies * accumulation, micro, devices, devices)
    else:
        draft.require("train.batch_size", "The file has no train_input.batch_size.")
        draft["hardware.devices"] = devices
    if accumulation > 1:
        draft.assume("The counts of steps are optimizer steps. Release 2.2 may count batches.")
    if batches := source.positive("eval_steps"):
        size = source.count("eval_input.batch_size", batch)
        draft.offer("eval.max_samples", size and batches * size * copies)
    return accumulation


def _length(source: Source, draft: Draft, accumulation: int) -> None:
    limit, steps = source.count("max_steps", None), source.count("num_steps", None)
    count, batches = source.count("num_epochs", None), source.count("steps_per_epoch", None)
    if steps and count:
        source.refuse("num_steps", "num_epochs is set too. Keep one of the two")
    if count and batches:
        draft["train.epoch_length"] = max(1, batches // accumulation)
        steps = count * draft["train.epoch_length"]
    if count and not (limit and steps and limit < steps):
        draft["train.duration"] = epochs(count)
        if limit and not steps:
            draft.lose(
                "max_steps",
                f"The run is not capped at {limit:,} steps. If evenstep plan shows more, set "
                f"train.duration={limit}.",
            )
    elif limit or steps:
        draft["train.duration"] = min(length for length in (limit, steps) if length)
    else:
        draft.require("train.duration", "The file has no max_steps, num_steps or num_epochs.")


def _data_order(source: Source, draft: Draft) -> None:
    draft["train.shuffle"] = source.flag("train_input.shuffle", True)
    draft["train.data_seed"] = source.integer("train_input.shuffle_seed", None)
    name = source.first("train_input.drop_last", "train_input.drop_last_batch")
    draft["train.remainder"] = "drop" if source.flag(name, True) else "keep"
    workers = source.integer("train_input.num_workers", 0)
    workers = (
        max(1, workers) * hosts if (hosts := source.positive("num_workers_per_csx")) else workers
    )
    set_workers(draft, workers, source.positive("train_input.prefetch_factor"))


def _evaluation(source: Source, draft: Draft) -> None:
    mode = source.text("mode", "train_and_eval")
    draft["eval.every"] = None
    if "train" not in mode:
        draft.lose("mode", "The experiment trains. evenstep eval and predict use its run.")
    elif mode == "train":
        draft.remark("It has no effect, as in Model Zoo: the mode is train.", "eval_frequency")
    elif source.raw("eval_frequency") == "epoch":
        draft["eval.every"] = epochs(1)
    elif (every := source.number("eval_frequency", 0.0)) > 0:
        is_share = every <= 1 and not isinstance(source.raw("eval_frequency"), int)
        draft["eval.every"] = percent(every) if is_share else int(every)
    elif "num_epochs" in source and "eval_frequency" not in source:
        draft["eval.every"] = epochs(1)
    if draft["eval.every"] and "mode" not in source:
        draft.assume("The mode is train_and_eval, which is usually given on the command line.")


def _saving(source: Source, draft: Draft) -> None:
    draft["root"] = source.text("model_dir", "./model_dir")
    draft["checkpoint.every"] = source.positive("checkpoint_steps")
    draft["checkpoint.keep"] = source.positive("max_checkpoints")
    draft["checkpoint.at_start"] = source.flag("save_initial_checkpoint")
    draft["fresh"] = not source.flag("autoload_last_checkpoint", True)
    if not (path := source.text("checkpoint_path", None)):
        return
    states = [word for word in source.words("load_checkpoint_states") if word != "all"]
    if set(states) - _PARTS.keys():
        source.refuse("load_checkpoint_states", f"the parts are {listing(_PARTS)}")
    parts = [*{part: None for state in states if (part := _PARTS[state])}]
    set_start(draft, path, parts or "all")
    if "progress" in parts and "dataloader" not in states:
        draft["train.skip"] = 0
    if parts != ["progress"]:
        draft["init.strict"] = not source.flag("disable_strict_checkpoint_loading")
    if ("progress" in parts or not parts) and ("num_steps" in source or "num_epochs" in source):
        draft.differ("train.duration counts from step 0, and not from the restored step.")


def _inspection(source: Source, draft: Draft) -> None:
    draft["log.every"] = source.integer("log_steps", 1) or None
    for key, name in (("log.level", "logging"), ("log.rank_level", "wsc_log_level")):
        draft.offer(key, LOG_LEVELS.get(source.text(name, "").lower()))
    draft.offer("log.tensorboard", source.text("summary_dir", None))
    if source.below("op_profiler_config."):
        ends = (f"op_profiler_config.{end}_step" for end in ("start", "end"))
        draft["inspect.profile"] = [source.integer(name, 1) for name in ends]
    summaries = {
        "inputs": source.flag("log_input_summaries"),
        "activations": source.flag("dump_activations"),
    }
    draft["inspect.summaries"] = [kind for kind, is_on in summaries.items() if is_on]
    if draft["inspect.summaries"]:
        draft.offer("inspect.every", draft["log.every"])
    compiles, cache = source.flag("compile_only"), source.text("compile_dir", None)
    draft["inspect.dry_run"] = compiles or source.flag("validate_only")
    if (compiles or cache) and not source.flag("retrace_every_iteration"):
        draft["compile.scope"], draft["compile.cache"] = "model", cache
