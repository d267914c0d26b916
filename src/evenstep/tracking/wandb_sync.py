"""Uploads what runs logged offline. A run's legs share an id, and so become one W&B run."""

import logging
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from evenstep.config.wording import counted
from evenstep.runs.folder import RunFolder
from evenstep.runs.lock import holder_of

log = logging.getLogger(__name__)

_RUNS_IN_ONE_CALL = 100


def sync(folders: Sequence[RunFolder]) -> bool:
    """Whether all went up."""
    running = [folder for folder in folders if holder_of(folder.lock)]
    pending = [legs for folder in folders if folder not in running and (legs := _unsynced(folder))]
    if running:
        log.info("Left for later, because still running: %s.", counted(len(running), "run"))
    for start in range(0, len(pending), _RUNS_IN_ONE_CALL):
        # The client sends the legs of one run in the order in which they started.
        batch = [
            str(leg.parent) for run in pending[start : start + _RUNS_IN_ONE_CALL] for leg in run
        ]
        command = [sys.executable, "-P", "-m", "wandb", "sync", "--yes", *batch]
        environment = {"WANDB_ERROR_REPORTING": "false", **os.environ, "WANDB_MODE": "online"}
        if subprocess.run(command, stdin=subprocess.DEVNULL, env=environment).returncode:
            break
    left = sum(not all(map(_is_synced, legs)) for legs in pending)
    if left:
        log.error(
            "%s could not be uploaded. Check `wandb login` and the network, and sync again.",
            counted(left, "run"),
        )
    if len(pending) > left or not pending:
        log.info("Uploaded %s to W&B.", counted(len(pending) - left, "run"))
    return not left


def _unsynced(folder: RunFolder) -> list[Path]:
    legs = sorted(folder.path.glob("wandb/offline-run-*/run-*.wandb"))
    return [leg for leg in legs if not _is_synced(leg)]


def _is_synced(leg: Path) -> bool:
    return leg.with_name(f"{leg.name}.synced").exists()
