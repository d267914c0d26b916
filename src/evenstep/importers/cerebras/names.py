"""The keys of both layouts, under the names of the earlier one."""

import re
from collections.abc import Iterator
from typing import Any

from evenstep.importers.reading import Tree
from evenstep.importers.source import Entry, leaves

SECTIONS = ("runconfig", "train_input", "eval_input")

_RENAMED = {
    r"runconfig\.(experimental|ini|debug_args)\..*": r"\1",
    r"runconfig\.wsc_log_level\..*": "wsc_log_level.role",
    r"runconfig\.(.*)": r"\1",
    r"init\.(model_dir|seed|model\..*)": r"\1",
    r"init\.optimizer\.[^.]+\.(.*)": r"optimizer.\1",
    r"init\.schedulers": "optimizer.learning_rate",
    r"init\.precision\.enabled": "model.mixed_precision",
    r"init\.precision\.fp16_type": "model.fp16_type",
    r"init\.precision\.precision_opt_level": "precision_opt_level",
    r"init\.precision\.(.*)": r"optimizer.\1",
    r"init\.loop\.grad_accum_steps": "optimizer.grad_accum_steps",
    r"init\.checkpoint\.steps": "checkpoint_steps",
    r"init\.logging\.log_level": "logging",
    r"init\.(device|backend\.backend_type)": "target_device",
    r"init\.(loop|checkpoint|logging|backend\.cluster_config|backend)\.(.*)": r"\2",
    r"init\.callbacks\.ScopedTrainFlags\.csx\.performance\.(.*)": r"train_input.\1",
    r"init\.callbacks\.KeepNCheckpoints\.n": "max_checkpoints",
    r"init\.callbacks\.LoadCheckpointStates\.(load_checkpoint_states)": r"\1",
    r"fit\.ckpt_path": "checkpoint_path",
    r"fit\.train_dataloader\.(.*)": r"train_input.\1",
    r"fit\.val_dataloader\.(.*)": r"eval_input.\1",
}


def is_trainer_tree(tree: Tree) -> bool:
    trainer = _only(tree.get("trainer"))
    return isinstance(trainer, dict) and "init" in trainer


def entries(tree: Tree) -> Iterator[Entry]:
    if is_trainer_tree(tree):
        trainer = {key: _unlisted(part) for key, part in _only(tree["trainer"]).items()}
        tree = tree | {"trainer": trainer}
        init = trainer["init"] if isinstance(trainer["init"], dict) else {}
        for name in init["optimizer"] if isinstance(init.get("optimizer"), dict) else ():
            yield Entry(f"trainer.init.optimizer.{name}", "optimizer.optimizer_type", name)
    for key, value in leaves(tree):
        name = key.removeprefix("trainer.")
        matches = ((re.fullmatch(old, name), new) for old, new in _RENAMED.items())
        yield Entry(key, next((m.expand(new) for m, new in matches if m), name), value)


def _only(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _unlisted(part: Any) -> Any:
    """Callbacks are a list of mappings with one key each, and loaders may be listed too."""
    if not isinstance(part, dict):
        return part
    part = {key: _only(item) if key.endswith("dataloader") else item for key, item in part.items()}
    if isinstance(callbacks := part.get("callbacks"), list):
        part["callbacks"] = {k: v for c in callbacks if isinstance(c, dict) for k, v in c.items()}
    return part
