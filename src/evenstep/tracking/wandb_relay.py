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
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from evenstep.processes import PAUSE_SIGNALS

_POLL_SECONDS = 0.2
_CONNECT_SECONDS = 10
_RESEND_SECONDS = 60


class Relay:
    def __init__(self, order: dict[str, Any]) -> None:
        self._order = order
        # Opened at once: if the run is killed, its next start puts another file in this place.
        self._record = Path(order["metrics"]).open("rb")  # noqa: SIM115
        self._record.seek(order["offset"])
        self._marks: deque[int] = deque(maxlen=round(_RESEND_SECONDS / _POLL_SECONDS))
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
        run = wandb.init(**self._order["init"], mode=mode, resume="allow", settings=settings)
        where = run.url if mode == "online" else "offline, in the run's wandb folder"
        _tell(logging.INFO, f"W&B: {where}")
        # Not W&B's own step, which would drop the rows that a resumed run writes again.
        run.define_metric("*", step_metric="step")
        for row in self._rows():
            run.log(row)
        run.summary["status"] = self._status
        run.finish(exit_code=int(self._status not in ("finished", "paused")))

    def _rows(self) -> Iterator[dict[str, Any]]:
        if self._marks:  # A client that died may have taken its latest rows with it.
            self._record.seek(self._marks[0])
        while True:
            is_last_look = self._run_has_ended.is_set()
            if os.fstat(self._record.fileno()).st_size > self._record.tell():
                self._marks.append(self._record.tell())
            while (line := self._record.readline()).endswith(b"\n"):
                yield {key: value for key, value in json.loads(line).items() if value is not None}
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
