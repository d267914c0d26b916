"""Evaluating, saving, resuming, logging and profiling."""

from evenstep.importers.common import file_name, set_hub, set_start
from evenstep.importers.draft import Draft, epochs, percent
from evenstep.importers.mindformers.names import Defaults
from evenstep.importers.mindformers.problem import is_path
from evenstep.importers.source import Source

_STRATEGIES = ("no", "steps", "epoch")


def convert(source: Source, draft: Draft, defaults: Defaults) -> None:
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
    """A fraction means what mindformers documents, although it never converts one."""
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
