"""`evenstep eval`: a run's stored settings, on the hardware at hand."""

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from evenstep.compose.overrides import apply, parse
from evenstep.config import yaml_files
from evenstep.config.layout import make_layout
from evenstep.config.settings import Settings
from evenstep.config.validation import validate
from evenstep.errors import UsageError, listing
from evenstep.launch.jobs import run_on_ranks
from evenstep.launch.ranks import Report
from evenstep.launch.seats import given_seat, settle_hardware
from evenstep.runs.folder import RunFolder
from evenstep.runs.metrics import Row
from evenstep.runs.result import Ending, Result, Status

if TYPE_CHECKING:
    from evenstep.engine.world import World

_CHANGEABLE = ("hardware", "parallel", "precision", "data", "task")


def evaluate_run(path: Path, overrides: list[str], best: bool) -> Row | None:
    """None if the evaluation failed. Empty on any rank of torchrun but the first."""
    path = path.absolute()
    folder = next(
        (RunFolder(p) for p in (path, *path.parents[:2]) if RunFolder(p).config.is_file()), None
    )
    if folder is None or not path.exists():
        raise UsageError(
            f"{path} is not a run folder or one of its checkpoints. Name a folder with a "
            "config.yaml, such as runs/<experiment>/<run id>."
        )
    result = folder.read_result()
    if best:
        if not result or not result.best:
            raise UsageError(f"--best: {folder.shown()} has not been validated. Leave it out.")
        path = folder.checkpoints / f"step-{result.best.step}"
    if result and result.workdir:
        sys.path.append(result.workdir)
    settings = _settings_for(folder, overrides)
    outcome = run_on_ranks(partial(_score, settings, path, result), settings, pausable=False)
    if outcome.ending.status is Status.FAILED:
        return None
    return next((report for report in outcome.reports if isinstance(report, dict)), {})


def _settings_for(folder: RunFolder, overrides: list[str]) -> Settings:
    tree = yaml_files.read_mapping(folder.config)
    trained = validate(tree)
    micro_batch = make_layout(trained).eval_micro_batch
    if trained.hardware.micro_batch_size == "auto" and (result := folder.read_result()):
        micro_batch = trained.hardware.eval_micro_batch_size or result.legs[-1].micro_batch
    # The run's machine may be another, and whatever it started from may be gone.
    tree |= {
        "hardware": {"name": "cpu" if trained.hardware.device == "cpu" else "auto"},
        "parallel": {"name": "ddp", "plan": tree["parallel"].get("plan", {})},
        "init": {},
    }
    for override in map(parse, overrides):
        section, _, name = override.key_or_group.partition(".")
        if section not in _CHANGEABLE:
            raise UsageError(f"{override.input_line}: eval can change only {listing(_CHANGEABLE)}.")
        if name:
            apply(tree, override)
        else:
            kept = tree[section] if section in ("hardware", "parallel") else {}
            tree[section] = kept | {"name": override.value()}
    hardware = tree["hardware"]
    hardware.setdefault("eval_micro_batch_size", hardware.pop("micro_batch_size", micro_batch))
    return settle_hardware(validate(tree), given_seat())


def _score(
    settings: Settings, path: Path, result: Result | None, world: "World", _: object, report: Report
) -> Ending:
    from evenstep.training.scoring import score

    metrics = score(settings, path, result, world)
    if world.is_main:
        report(metrics)
    return Ending(Status.FINISHED)
