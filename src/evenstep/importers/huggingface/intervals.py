"""Evaluating, saving, pushing and logging."""

from evenstep.errors import listing
from evenstep.importers.common import LOG_LEVELS, set_hub
from evenstep.importers.draft import Draft, epochs
from evenstep.importers.huggingface.schedule import share_of_run
from evenstep.importers.source import Source

_STRATEGIES = ("no", "steps", "epoch")
_METRICS = ("loss", "accuracy", "perplexity", "f1")
_LACKS = {"causal_lm": "f1", "classification": "perplexity"}


def convert(source: Source, draft: Draft) -> None:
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
