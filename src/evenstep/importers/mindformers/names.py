"""A YAML file has other keys than the arguments, and other defaults."""

from collections.abc import Iterator
from dataclasses import dataclass

from evenstep.importers.reading import Tree
from evenstep.importers.source import Entry, Source, leaves
from evenstep.importers.table import fields_of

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
    """Those of the classes behind a YAML file, or those of TrainingArguments."""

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
