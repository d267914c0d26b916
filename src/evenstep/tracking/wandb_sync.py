"""Sends W&B what it lacks of runs: their offline legs, and the rows that any leg has lost.

A run's legs share an id, and so become one W&B run. The client runs in a process of its own, which
has no terminal to prompt on.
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
from evenstep.tracking import wandb_state
from evenstep.tracking.logs import log_to_console
from evenstep.tracking.wandb_mirror import address_of, config_of
from evenstep.tracking.wandb_state import History, OfflineLeg

log = logging.getLogger("evenstep.tracking.wandb_sync")

_RUNS_IN_ONE_CALL = 100
_ANSWER_SECONDS = 10
_FINISH_SECONDS = 60
_ROWS_A_SECOND = 100
_LAG_SECONDS = 3
"""How long the server may take to show rows that it has been sent."""
_ADVICE = "Check `wandb login` and the network, and sync again."


def sync(folders: Sequence[RunFolder]) -> bool:
    """Says whether W&B now holds every row of the runs that are not running."""
    running = [folder for folder in folders if holder_of(folder.lock)]
    if running:
        log.info("Left for later, because still running: %s.", counted(len(running), "run"))
    paths = [str(folder.path) for folder in folders if folder not in running and _is_open(folder)]
    if not paths:
        log.info("Uploaded 0 runs to W&B.")
        return True
    environment = {"WANDB_ERROR_REPORTING": "false", **os.environ, "WANDB_MODE": "online"}
    command = [sys.executable, "-P", "-m", __name__]
    return not subprocess.run(command, input=json.dumps(paths).encode(), env=environment).returncode


def _is_open(folder: RunFolder) -> bool:
    """Whether the run has used W&B, and is not known to have arrived there."""
    if not (folder.path / "wandb").is_dir():
        return False
    if not (wandb_id := _wandb_id(folder)):
        return False
    has_legs = any(folder.path.glob(f"wandb/*run-*/run-{wandb_id}.wandb"))
    is_confirmed = wandb_state.is_confirmed(folder.path, Digest.of(folder.metrics))
    return (has_legs or bool(wandb_state.read_address(folder.path))) and not is_confirmed


def _wandb_id(folder: RunFolder) -> str | None:
    result = folder.read_result()
    return result.wandb_id if result else wandb_state.read_address(folder.path).get("id")


class _Run:
    """One run that is being completed on the server."""

    def __init__(self, wandb: Any, api: Any, folder: RunFolder) -> None:
        self._wandb, self._api, self.folder = wandb, api, folder
        if not (result := folder.read_result()):
            raise UsageError("its result.json is damaged. Run its command first")
        self._result, self._settings = result, folder.read_settings()
        self._noted = wandb_state.read_address(folder.path)
        self._address = self._noted or address_of(self._settings, result)
        self._record = Digest.of(folder.metrics)
        self._length = sum(1 for _ in read_rows(folder.metrics))
        self._status = str(Status.INTERRUPTED if result.status is Status.RUNNING else result.status)
        self.legs: list[OfflineLeg] = []
        """The offline legs that `wandb sync` is to upload."""
        self.was_sent = False

    def prepare(self) -> None:
        """Chooses the offline legs that go on where W&B ends, and sends the rows before them."""
        legs = wandb_state.unsynced_legs(self.folder.path, self._result.wandb_id)
        self.legs = [leg for leg in legs if not leg.rows]  # Of a version that noted no rows.
        noted = [leg for leg in legs if leg.rows]
        if noted and not self.legs:
            held, start = self._held(self._history()), noted[0].rows["start"]
            end = start
            for leg in noted if held <= start else ():
                if "end" not in leg.rows or leg.rows["start"] > end:
                    break
                self.legs.append(leg)
                end = leg.rows["end"]
            if self.legs and held < start:
                self._send(held, start)
        for leg in noted:
            if leg not in self.legs:
                leg.retire()
        self.was_sent |= bool(self.legs)

    def complete(self) -> None:
        """Sends the rows that are still missing, and has the server confirm them."""
        history = self._awaited(self._length) if self.was_sent else self._history()
        if not history and not self._noted and not self.legs:
            log.warning(
                "%s is left out: W&B's project %s does not have it. If it is in another, set "
                "WANDB_PROJECT.",
                self.folder.shown(),
                self._address["project"],
            )
            return
        held = self._held(history)
        if held < self._length or not history or history.status != self._status:
            self._send(held, self._length)
        for leg in self.legs:  # One that the client could not read has come from the record.
            leg.retire()
        wandb_state.confirm(self.folder.path, self._record)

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
                run.log(wandb_state.as_logged(row))
            run.summary["status"] = self._status
        finally:
            run.finish(exit_code=wandb_state.exit_code(self._status))
        self.was_sent = True
        # The client also returns when the server has refused the rows.
        if (missing := min(end, self._length) - self._held(self._awaited(end))) > 0:
            raise UsageError(f"W&B has not taken {counted(missing, 'row')}")

    def _awaited(self, rows: int) -> History | None:
        deadline = time.monotonic() + _LAG_SECONDS
        while self._held(history := self._history()) < rows and time.monotonic() < deadline:
            time.sleep(0.5)
        return history

    def _history(self) -> History | None:
        return History.fetch(self._api, self._address, _ANSWER_SECONDS)

    def _held(self, history: History | None) -> int:
        first_steps = [leg.first_step for leg in self._result.legs]
        return history.rows_held(read_rows(self.folder.metrics), first_steps) if history else 0


def _complete_all(folders: Sequence[RunFolder]) -> bool:
    try:
        import wandb

        api = wandb.Api(timeout=_ANSWER_SECONDS)
    except Exception as error:
        log.error("W&B cannot be reached: %s. %s", _cause(error), _ADVICE)
        return False
    runs: dict[RunFolder, _Run] = {}
    failed = []

    def attempt(folder: RunFolder, action: Callable[[RunFolder], object]) -> None:
        try:
            action(folder)
        except Exception as error:
            log.error("%s: %s.", folder.shown(), _cause(error))
            failed.append(folder)
            runs.pop(folder, None)

    for folder in folders:
        attempt(folder, lambda f: runs.setdefault(f, _Run(wandb, api, f)).prepare())
    _upload([run.legs for run in runs.values() if run.legs])
    for folder in list(runs):
        attempt(folder, lambda f: runs[f].complete())
    if failed:
        log.error("%s could not be uploaded. %s", counted(len(failed), "run"), _ADVICE)
    if (sent := sum(run.was_sent for run in runs.values())) or not failed:
        log.info("Uploaded %s to W&B.", counted(sent, "run"))
    with suppress(Exception):
        wandb.teardown()
    return not failed


def _upload(runs: list[list[OfflineLeg]]) -> None:
    # Not through this process's client, whose service would be asked for the same ids.
    environment = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}
    for start in range(0, len(runs), _RUNS_IN_ONE_CALL):
        # The client sends the legs of one run in the order in which they started.
        batch = [leg.file.parent for run in runs[start : start + _RUNS_IN_ONE_CALL] for leg in run]
        command = [sys.executable, "-P", "-m", "wandb", "sync", "--yes", *map(str, batch)]
        subprocess.run(command, stdin=subprocess.DEVNULL, env=environment)


def _cause(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0] or type(error).__name__
    return without_credentials(first_line).rstrip(".")


if __name__ == "__main__":
    log_to_console()
    sys.exit(not _complete_all([RunFolder(Path(path)) for path in json.load(sys.stdin)]))
