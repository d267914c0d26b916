"""The run's side of W&B. The client lives in another process, which follows metrics.jsonl.

So nothing that befalls the client or its server can block or end a training step.
"""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO, Any

from evenstep.config.credentials import shareable
from evenstep.config.settings import Settings
from evenstep.runs.files import strict_json
from evenstep.runs.folder import RunFolder
from evenstep.runs.result import Result, Status
from evenstep.tracking.wandb_state import note_address

log = logging.getLogger(__name__)


def address_of(settings: Settings, result: Result) -> dict[str, Any]:
    """Returns the arguments of `wandb.init` that name the run."""
    wandb = settings.wandb
    return {
        "id": result.wandb_id,
        "project": wandb.project or os.environ.get("WANDB_PROJECT") or "evenstep",
        "entity": wandb.entity or os.environ.get("WANDB_ENTITY"),
        "group": wandb.group,
        "name": wandb.name or f"{settings.name}-{result.run_id}",
        "tags": wandb.tags or None,
    }


def config_of(settings: Settings, result: Result) -> dict[str, Any]:
    return shareable(settings.stored()) | {"run_id": result.run_id}


class WandbLogger:
    def __init__(self, settings: Settings, folder: RunFolder, result: Result) -> None:
        """Mirrors the rows that are written from now on, and any earlier ones that W&B lacks."""
        wandb = settings.wandb
        self._timeout = wandb.timeout
        mode = os.environ.get("WANDB_MODE", "auto") if wandb.mode == "auto" else wandb.mode
        self._is_wanted = mode != "disabled"
        self._relay: subprocess.Popen[str] | None = None
        self._folder, self._address = folder, address_of(settings, result)
        self._order = {
            "mode": mode,
            "metrics": str(folder.metrics),
            "offset": folder.metrics.stat().st_size,
            "timeout": wandb.timeout,
            "pid": os.getpid(),
            "folder": str(folder.path),
            "first_steps": [leg.first_step for leg in result.legs],
            "address": self._address,
            "config": config_of(settings, result),
        }

    def start(self) -> None:
        if not self._is_wanted:
            return
        self._is_wanted = False
        note_address(self._folder.path, self._address)
        try:
            self._relay = subprocess.Popen(
                [sys.executable, "-P", "-m", "evenstep.tracking.wandb_relay"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                encoding="utf-8",
                env={"WANDB_ERROR_REPORTING": "false", **os.environ},
                start_new_session=True,  # Out of the reach of Ctrl-C.
            )
        except OSError as error:
            log.warning("W&B could not be started (%s). Training goes on without it.", error)
            return
        self._listener = threading.Thread(target=_repeat, args=(self._relay.stdout,), daemon=True)
        self._listener.start()
        self._send(self._order)

    def finish(self, status: Status) -> None:
        self.start()
        if not self._relay:
            return
        self._send({"status": status})
        try:
            if self._relay.wait(self._timeout):
                log.warning("W&B's process ended early. `evenstep sync` sends what is missing.")
        except subprocess.TimeoutExpired:
            log.warning(
                "W&B did not finish within wandb.timeout=%g s, and may lack rows. "
                "`evenstep sync` sends them.",
                self._timeout,
            )
        self.abandon()
        self._listener.join(1)

    def abandon(self) -> None:
        self._is_wanted = False
        if self._relay:
            if self._relay.poll() is None:
                os.killpg(self._relay.pid, signal.SIGKILL)
                self._relay.wait()
            with suppress(OSError):
                assert self._relay.stdin
                self._relay.stdin.close()

    def _send(self, message: object) -> None:
        assert self._relay and self._relay.stdin
        with suppress(OSError):
            print(strict_json(message), file=self._relay.stdin, flush=True)


def _repeat(lines: IO[str]) -> None:
    with lines:
        for line in lines:
            with suppress(ValueError, TypeError):
                level, message = json.loads(line)
                log.log(level, "%s", message)
