"""The process that holds the W&B client.

Standard input brings an order, and later the run's final status. Standard output takes
`[level, message]` lines for the run's log.
"""

import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any

from evenstep.processes import PAUSE_SIGNALS
from evenstep.runs.files import Digest
from evenstep.runs.metrics import Row
from evenstep.tracking import wandb_state
from evenstep.tracking.wandb_state import History, OfflineLeg

_POLL_SECONDS = 0.2
_CONNECT_SECONDS = 10


class Relay:
    def __init__(self, order: dict[str, Any]) -> None:
        self._order = order
        # Opened at once: if the run is killed, its next start puts another file in this place.
        self._record = Path(order["metrics"]).open("rb")  # noqa: SIM115
        self._folder, self._address = Path(order["folder"]), order["address"]
        self._next = self._record.read(order["offset"]).count(b"\n")
        """The number of the row that is to be logged next."""
        self._status = "interrupted"
        self._run_has_ended = threading.Event()
        threading.Thread(target=self._await_end, daemon=True).start()

    def run(self) -> None:
        try:
            import wandb
        except Exception as error:
            _tell(
                logging.WARNING, f"W&B cannot be imported ({error}). Training goes on without it."
            )
            return
        mode = self._order["mode"]
        for attempt in ("offline" if mode in ("offline", "dryrun") else "online", "offline"):
            try:
                self._mirror(wandb, attempt)
                return
            except Exception as error:
                is_logged_out = isinstance(error, wandb.errors.UsageError) and "API key" in str(
                    error
                )
                if mode != "auto" or not is_logged_out:
                    cause = str(error).strip().partition("\n")[0] or type(error).__name__
                    _tell(logging.WARNING, f"W&B failed {attempt}: {cause}")
                with suppress(Exception):
                    wandb.teardown(exit_code=1)  # Or else the id stays in use.

    def _mirror(self, wandb: Any, mode: str) -> None:
        settings = wandb.Settings(
            console="off",
            silent=True,
            init_timeout=min(_CONNECT_SECONDS, self._order["timeout"] / 3),
            x_stats_pid=self._order["pid"],
        )
        given = {**self._address, "dir": self._folder, "config": self._order["config"]}
        run = wandb.init(**given, mode=mode, resume="allow", settings=settings)
        where = run.url if mode == "online" else "offline, in the run's wandb folder"
        _tell(logging.INFO, f"W&B: {where}")
        if mode == "online":
            self._address["entity"] = run.entity
            wandb_state.note_address(self._folder, self._address)
            for leg in wandb_state.unsynced_legs(self._folder, run.id):
                leg.retire()
            self._next = self._rows_held(wandb, self._next) if run.resumed else 0
            self._log_all(run)
            self._confirm(wandb)
        else:
            leg, start = OfflineLeg(Path(run.settings.sync_file)), self._next
            leg.note_rows(start=start)
            self._log_all(run)
            leg.note_rows(start=start, end=self._next)

    def _log_all(self, run: Any) -> None:
        # Not W&B's own step, which would drop the rows that a resumed run writes again.
        run.define_metric("*", step_metric="step")
        for row in self._follow():
            run.log(wandb_state.as_logged(row))
            self._next += 1
        run.summary["status"] = self._status
        run.finish(exit_code=wandb_state.exit_code(self._status))

    def _confirm(self, wandb: Any) -> None:
        """Asks the server, since the client also finishes when its rows were refused."""
        if self._rows_held(wandb, self._next) < self._next:
            _tell(logging.WARNING, "W&B has not confirmed every row. `evenstep sync` sends them.")
            return
        self._record.seek(0)
        wandb_state.confirm(self._folder, reduce(Digest.plus, self._record, Digest()))

    def _rows_held(self, wandb: Any, most: int) -> int:
        """Returns how many of the first `most` rows W&B has, or 0 if it does not say."""
        try:
            history = History.fetch(wandb.Api(), self._address, _CONNECT_SECONDS)
        except Exception:
            return 0
        self._record.seek(0)
        rows = map(json.loads, islice(self._record, most))
        return history.rows_held(rows, self._order["first_steps"]) if history else 0

    def _follow(self) -> Iterator[Row]:
        """Yields the rows from `_next` on as they are written, until the run has ended."""
        self._record.seek(0)
        for _ in range(self._next):
            self._record.readline()
        while True:
            is_last_look = self._run_has_ended.is_set()
            while (line := self._record.readline()).endswith(b"\n"):
                yield json.loads(line)
            self._record.seek(-len(line), os.SEEK_CUR)
            if is_last_look:
                return
            self._run_has_ended.wait(_POLL_SECONDS)

    def _await_end(self) -> None:
        if line := sys.stdin.readline():
            self._status = json.loads(line)["status"]
        self._run_has_ended.set()
        # The run enforces this limit too, unless it was killed.
        threading.Event().wait(self._order["timeout"] + 1)
        os._exit(1)


def _tell(level: int, message: str) -> None:
    with suppress(OSError):
        print(json.dumps([level, message]), flush=True)


if __name__ == "__main__":
    for number in PAUSE_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    Relay(json.loads(sys.stdin.readline())).run()
