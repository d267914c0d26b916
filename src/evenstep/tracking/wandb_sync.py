"""Sends W&B what it lacks of runs: what they logged offline, and any rows that were lost.

A run's attempts share an id, and so become one W&B run. The client runs in a process of its own,
which has no terminal to prompt on.
"""

import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from evenstep.config.wording import counted
from evenstep.errors import UsageError, without_credentials
from evenstep.runs.files import Digest
from evenstep.runs.folder import RunFolder
from evenstep.runs.lock import holder_of
from evenstep.runs.metrics import read_rows
from evenstep.runs.result import Status
from evenstep.tracking.logs import log_to_console
from evenstep.tracking.wandb import (
    History,
    OfflineRun,
    address_of,
    as_logged,
    config_of,
    confirm,
    exit_code,
    is_confirmed,
    read_address,
    unsynced_offline_runs,
)

log = logging.getLogger("evenstep.tracking.wandb_sync")

_RUNS_IN_ONE_CALL = 100
_ANSWER_SECONDS = 10
_FINISH_SECONDS = 60
_ROWS_A_SECOND = 100
_LAG_SECONDS = 3
"""How long the server may take to show rows that it has been sent."""
_ADVICE = "Check `wandb login` and the network, and sync again."


def sync(folders: Sequence[RunFolder]) -> bool:
    """Sends what W&B lacks of the runs that are not running, and says whether all has arrived."""
    running = [folder for folder in folders if holder_of(folder.lock)]
    if running:
        log.info("Left for later, because still running: %s.", counted(len(running), "run"))
    paths = [
        str(folder.path) for folder in folders if folder not in running and _needs_sync(folder)
    ]
    if not paths:
        log.info("Uploaded 0 runs to W&B.")
        return True
    environment = {"WANDB_ERROR_REPORTING": "false", **os.environ, "WANDB_MODE": "online"}
    command = [sys.executable, "-P", "-m", __name__]
    return not subprocess.run(command, input=json.dumps(paths).encode(), env=environment).returncode


def _needs_sync(folder: RunFolder) -> bool:
    """Whether the run has used W&B, and is not known to have arrived there."""
    if not (folder.path / "wandb").is_dir():
        return False
    if not (wandb_id := _wandb_id(folder)):
        return False
    has_files = any(folder.path.glob(f"wandb/*run-*/run-{wandb_id}.wandb"))
    has_used_wandb = has_files or bool(read_address(folder.path))
    return has_used_wandb and not is_confirmed(folder.path, Digest.of(folder.metrics))


def _wandb_id(folder: RunFolder) -> str | None:
    result = folder.read_result()
    return result.wandb_id if result else read_address(folder.path).get("id")


class _RunSync:
    """Completes one run on the server."""

    def __init__(self, wandb: Any, api: Any, folder: RunFolder) -> None:
        self._wandb, self._api, self.folder = wandb, api, folder
        if not (result := folder.read_result()):
            raise UsageError("its result.json is damaged. Run its command first")
        self._result, self._settings = result, folder.read_settings()
        self._noted = read_address(folder.path)
        self._address = self._noted or address_of(self._settings, result)
        self._record = Digest.of(folder.metrics)
        self._length = sum(1 for _ in read_rows(folder.metrics))
        self._status = str(Status.INTERRUPTED if result.status is Status.RUNNING else result.status)
        self.to_upload: list[OfflineRun] = []
        """The offline files that `wandb sync` is to upload."""
        self.was_sent = False

    def prepare(self) -> None:
        """Chooses the offline files that go on where W&B ends, and sends the rows before them."""
        unsynced = unsynced_offline_runs(self.folder.path, self._result.wandb_id)
        # Earlier versions noted no rows.
        self.to_upload = [offline for offline in unsynced if not offline.rows]
        noted = [offline for offline in unsynced if offline.rows]
        if noted and not self.to_upload:
            received, start = self._received(self._history()), noted[0].rows["start"]
            end = start
            for offline in noted if received <= start else ():
                if "end" not in offline.rows or offline.rows["start"] > end:
                    break
                self.to_upload.append(offline)
                end = offline.rows["end"]
            if self.to_upload and received < start:
                self._send(received, start)
        for offline in noted:
            if offline not in self.to_upload:
                offline.mark_synced()
        self.was_sent |= bool(self.to_upload)

    def complete(self) -> None:
        """Sends the rows that are still missing, and has the server confirm them."""
        history = self._awaited(self._length) if self.was_sent else self._history()
        if not history and not self._noted and not self.to_upload:
            log.warning(
                "%s is left out: W&B's project %s does not have it. If it is in another, set "
                "WANDB_PROJECT.",
                self.folder.shown(),
                self._address["project"],
            )
            return
        received = self._received(history)
        if received < self._length or not history or history.status != self._status:
            self._send(received, self._length)
        for (
            offline
        ) in self.to_upload:  # One that the client could not read has come from the record.
            offline.mark_synced()
        confirm(self.folder.path, self._record)

    def _send(self, start: int, end: int) -> None:
        settings = self._wandb.Settings(
            console="off",
            silent=True,
            init_timeout=_ANSWER_SECONDS,
            finish_timeout=_FINISH_SECONDS + (end - start) / _ROWS_A_SECOND,
            # This machine did not train the run.
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
            disable_git=True,
        )
        config, folder = config_of(self._settings, self._result), self.folder
        run = self._wandb.init(
            **self._address, dir=folder.path, config=config, resume="allow", settings=settings
        )
        try:
            run.define_metric("*", step_metric="step")
            for row in islice(read_rows(folder.metrics), start, end):
                run.log(as_logged(row))
            run.summary["status"] = self._status
        finally:
            run.finish(exit_code=exit_code(self._status))
        self.was_sent = True
        # The client also returns when the server has refused the rows.
        if (missing := min(end, self._length) - self._received(self._awaited(end))) > 0:
            raise UsageError(f"W&B has not taken {counted(missing, 'row')}")

    def _awaited(self, rows: int) -> History | None:
        deadline = time.monotonic() + _LAG_SECONDS
        while self._received(history := self._history()) < rows and time.monotonic() < deadline:
            time.sleep(0.5)
        return history

    def _history(self) -> History | None:
        return History.fetch(self._api, self._address, _ANSWER_SECONDS)

    def _received(self, history: History | None) -> int:
        first_steps = [attempt.first_step for attempt in self._result.legs]
        return history.rows_received(read_rows(self.folder.metrics), first_steps) if history else 0


def _complete_all(folders: Sequence[RunFolder]) -> bool:
    try:
        import wandb

        api = wandb.Api(timeout=_ANSWER_SECONDS)
    except Exception as error:
        log.error("W&B cannot be reached: %s. %s", _cause(error), _ADVICE)
        return False
    runs: dict[RunFolder, _RunSync] = {}
    failed = []

    def attempt(folder: RunFolder, action: Callable[[RunFolder], object]) -> None:
        try:
            action(folder)
        except Exception as error:
            log.error("%s: %s.", folder.shown(), _cause(error))
            failed.append(folder)
            runs.pop(folder, None)

    for folder in folders:
        attempt(folder, lambda f: runs.setdefault(f, _RunSync(wandb, api, f)).prepare())
    _upload([run.to_upload for run in runs.values() if run.to_upload])
    for folder in list(runs):
        attempt(folder, lambda f: runs[f].complete())
    if failed:
        log.error("%s could not be uploaded. %s", counted(len(failed), "run"), _ADVICE)
    if (sent := sum(run.was_sent for run in runs.values())) or not failed:
        log.info("Uploaded %s to W&B.", counted(sent, "run"))
    with suppress(Exception):
        wandb.teardown()
    return not failed


def _upload(runs: list[list[OfflineRun]]) -> None:
    # Not through this process's client, whose service would be asked for the same ids.
    environment = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}
    for start in range(0, len(runs), _RUNS_IN_ONE_CALL):
        # The client sends the files of one run in the order in which they started.
        batch = [
            offline.file.parent
            for run in runs[start : start + _RUNS_IN_ONE_CALL]
            for offline in run
        ]
        command = [sys.executable, "-P", "-m", "wandb", "sync", "--yes", *map(str, batch)]
        subprocess.run(command, stdin=subprocess.DEVNULL, env=environment)


def _cause(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0] or type(error).__name__
    return without_credentials(first_line).rstrip(".")


if __name__ == "__main__":
    log_to_console()
    sys.exit(not _complete_all([RunFolder(Path(path)) for path in json.load(sys.stdin)]))
