"""The W&B logger, whose client runs in a worker process and follows metrics.jsonl.

So nothing that befalls the client or its server can block or end a training step. Rows reach W&B
in order, and whoever goes online first sends those that are missing. W&B therefore holds the
beginning of metrics.jsonl, and its last row tells how much.
"""

import json
import logging
import os
import subprocess
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from evenstep.runs.files import Digest, read_json, strict_json, write_text
from evenstep.runs.metrics import Row
from evenstep.worker import WorkerProcess, receive

if TYPE_CHECKING:  # The worker imports this module, and has no use for these.
    from evenstep.config.settings import Settings
    from evenstep.runs.folder import RunFolder
    from evenstep.runs.result import Result, Status

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_CONNECT_SECONDS = 10
_ADDRESS = "wandb/evenstep-run.json"
_CONFIRMED = "wandb/evenstep-confirmed.json"
_ROWS = "evenstep-rows.json"
# What the client asks when it resumes. Its public API gives only a sample of the history.
_QUERY = """query RunResumeStatus($project: String, $entity: String, $name: String!) {
  model(name: $project, entityName: $entity) {
    bucket(name: $name, missingOk: true) { historyLineCount historyTail summaryMetrics }
  }
}"""


class WandbLogger:
    """Logs a run's settings and the rows of its metrics.jsonl to W&B, from a worker process."""

    def __init__(self, settings: "Settings", folder: "RunFolder", result: "Result") -> None:
        """Covers the rows that are written from now on, and any earlier ones that W&B lacks."""
        wandb = settings.wandb
        mode = os.environ.get("WANDB_MODE", "auto") if wandb.mode == "auto" else wandb.mode
        self._is_wanted = mode != "disabled"
        self._worker: WorkerProcess | None = None
        self._request = _Request(
            mode=mode,
            folder=str(folder.path),
            metrics=str(folder.metrics),
            offset=folder.metrics.stat().st_size,
            timeout=wandb.timeout,
            pid=os.getpid(),
            first_steps=[attempt.first_step for attempt in result.legs],
            address=address_of(settings, result),
            config=config_of(settings, result),
        )

    def start(self) -> None:
        """Starts the worker, unless W&B is disabled or this has been called before."""
        if not self._is_wanted:
            return
        self._is_wanted = False
        note_address(Path(self._request.folder), self._request.address)
        # If the run is killed, the worker still has time to send its last rows.
        worker = WorkerProcess(grace_seconds=self._request.timeout + 1)
        try:
            worker.submit(_log_run, json.loads(strict_json(self._request)))
        except OSError as error:
            log.warning("W&B could not be started (%s). Training goes on without it.", error)
            return
        self._worker = worker

    def finish(self, status: "Status") -> None:
        """Gives W&B the run's status, and waits at most `wandb.timeout` for the last rows."""
        self.start()
        if not self._worker:
            return
        self._worker.send(status)
        try:
            if not self._worker.wait(self._request.timeout):
                log.warning("W&B's process ended early. `evenstep sync` sends what is missing.")
        except subprocess.TimeoutExpired:
            log.warning(
                "W&B did not finish within wandb.timeout=%g s, and may lack rows. "
                "`evenstep sync` sends them.",
                self._request.timeout,
            )
        self.abandon()

    def abandon(self) -> None:
        """Ends the worker without waiting for it."""
        self._is_wanted = False
        if self._worker:
            self._worker.close()
        self._worker = None


class _Request(NamedTuple):
    """What the worker is told about the run."""

    mode: str
    folder: str
    metrics: str
    offset: int
    """The size of metrics.jsonl when this attempt began."""
    timeout: float
    pid: int
    """The process whose use of the machine W&B shows."""
    first_steps: list[int]
    address: dict[str, Any]
    config: dict[str, Any]


def address_of(settings: "Settings", result: "Result") -> dict[str, Any]:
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


def config_of(settings: "Settings", result: "Result") -> dict[str, Any]:
    """Returns the settings as W&B gets them, with any secret masked."""
    from evenstep.config.credentials import shareable  # Imports the settings, as above.

    return shareable(settings.stored()) | {"run_id": result.run_id}


# In the worker process.


def _log_run(request: list[Any]) -> None:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    _Follower(_Request(*request)).run()


class _Follower:
    """Passes the rows of metrics.jsonl to the client as they are written."""

    def __init__(self, request: _Request) -> None:
        self._request = request
        # Opened at once: if the run is killed, its next attempt puts another file here.
        self._record = Path(request.metrics).open("rb")  # noqa: SIM115
        self._folder, self._address = Path(request.folder), request.address
        self._next = self._record.read(request.offset).count(b"\n")
        """The number of the row that is to be logged next."""
        self._status = "interrupted"
        self._run_has_ended = threading.Event()
        threading.Thread(target=self._await_end, daemon=True).start()

    def run(self) -> None:
        """Logs until the run ends, and goes on offline if the first try fails."""
        try:
            import wandb
        except Exception as error:
            log.warning("W&B cannot be imported (%s). Training goes on without it.", error)
            return
        wanted = self._request.mode
        for mode in ("offline" if wanted in ("offline", "dryrun") else "online", "offline"):
            try:
                self._connect_and_log(wandb, mode)
                return
            except Exception as error:
                is_usage = isinstance(error, wandb.errors.UsageError)
                is_logged_out = is_usage and "API key" in str(error)
                if wanted != "auto" or not is_logged_out:
                    cause = str(error).strip().partition("\n")[0] or type(error).__name__
                    log.warning("W&B failed %s: %s", mode, cause)
                with suppress(Exception):
                    wandb.teardown(exit_code=1)  # Or else the id stays in use.

    def _connect_and_log(self, wandb: Any, mode: str) -> None:
        settings = wandb.Settings(
            console="off",
            silent=True,
            init_timeout=min(_CONNECT_SECONDS, self._request.timeout / 3),
            x_stats_pid=self._request.pid,
        )
        given = {**self._address, "dir": self._folder, "config": self._request.config}
        run = wandb.init(**given, mode=mode, resume="allow", settings=settings)
        where = run.url if mode == "online" else "offline, in the run's wandb folder"
        log.info("W&B: %s", where)
        if mode == "online":
            self._address["entity"] = run.entity
            note_address(self._folder, self._address)
            for offline in unsynced_offline_runs(self._folder, run.id):
                offline.mark_synced()
            self._next = self._rows_received(wandb, self._next) if run.resumed else 0
            self._log_all(run)
            self._confirm(wandb)
        else:
            offline, start = OfflineRun(Path(run.settings.sync_file)), self._next
            offline.note_rows(start=start)
            self._log_all(run)
            offline.note_rows(start=start, end=self._next)

    def _log_all(self, run: Any) -> None:
        # Not W&B's own step, which would drop the rows that a resumed run writes again.
        run.define_metric("*", step_metric="step")
        for row in self._follow():
            run.log(as_logged(row))
            self._next += 1
        run.summary["status"] = self._status
        run.finish(exit_code=exit_code(self._status))

    def _confirm(self, wandb: Any) -> None:
        """Notes that the server has every row, if so. The client also finishes if it has not."""
        if self._rows_received(wandb, self._next) < self._next:
            log.warning("W&B has not confirmed every row. `evenstep sync` sends them.")
            return
        self._record.seek(0)
        confirm(self._folder, reduce(Digest.plus, self._record, Digest()))

    def _rows_received(self, wandb: Any, most: int) -> int:
        """Returns how many of the first `most` rows W&B has, or 0 if it does not say."""
        try:
            history = History.fetch(wandb.Api(), self._address, _CONNECT_SECONDS)
        except Exception:
            return 0
        self._record.seek(0)
        rows = map(json.loads, islice(self._record, most))
        return history.rows_received(rows, self._request.first_steps) if history else 0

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
        self._status = receive() or self._status
        self._run_has_ended.set()


# How much of the record W&B has, and what the run's `wandb/` notes about that.


class History(NamedTuple):
    """What the server says of a run."""

    length: int = 0
    last_row: Row | None = None
    status: str | None = None

    @staticmethod
    def fetch(api: Any, address: dict[str, Any], timeout: float) -> "History | None":
        """Asks the server, without changing the run. Returns None if it has no such run."""
        names = {"project": address["project"], "entity": address["entity"], "name": address["id"]}
        answer = api._service_api.execute_graphql(_QUERY, names, timeout)
        if not (run := (answer["model"] or {}).get("bucket")):
            return None
        tail = json.loads(run["historyTail"] or "[]")
        status = json.loads(run["summaryMetrics"] or "{}").get("status")
        return History(run["historyLineCount"] or 0, json.loads(tail[-1]) if tail else None, status)

    def rows_received(self, rows: Iterable[Row], first_steps: Sequence[int]) -> int:
        """Returns how many of the record's leading rows W&B has.

        `first_steps` are the steps at which the run's attempts began.
        """
        if not (last := self.last_row):
            return 0
        # A row that the record lacks is from a killed attempt, whose last steps were taken again.
        resumed_at = max((s for s in first_steps if s <= last.get("step", -1)), default=-1)
        received = 0
        for count, row in enumerate(rows, start=1):
            is_last = as_logged(row).items() <= last.items()
            if is_last or row["step"] <= resumed_at:
                received = count
            if is_last:
                break
        return received if received <= self.length else 0  # There is a gap, at an unknown place.


class OfflineRun(NamedTuple):
    """The client's file of one offline attempt, which `wandb sync` can upload."""

    file: Path

    @property
    def rows(self) -> dict[str, int]:
        """Returns the `start` of its rows in the record, and their `end` if it was closed."""
        return read_json(self.file.with_name(_ROWS))

    @property
    def is_synced(self) -> bool:
        return self._mark.exists()

    def note_rows(self, **bounds: int) -> None:
        write_text(self.file.with_name(_ROWS), json.dumps(bounds))

    def mark_synced(self) -> None:
        """Keeps `wandb sync` from uploading rows that are sent from the record."""
        self._mark.touch()

    @property
    def _mark(self) -> Path:
        return self.file.with_name(f"{self.file.name}.synced")


def as_logged(row: Row) -> dict[str, float]:
    return {key: value for key, value in row.items() if value is not None}


def exit_code(status: str) -> int:
    return int(status not in ("finished", "paused"))


def unsynced_offline_runs(folder: Path, wandb_id: str) -> list[OfflineRun]:
    """Returns the run's files in order, without those of other programs in `wandb/`."""
    found = map(OfflineRun, sorted(folder.glob(f"wandb/offline-run-*/run-{wandb_id}.wandb")))
    return [offline for offline in found if not offline.is_synced]


def read_address(folder: Path) -> dict[str, Any]:
    """Returns the arguments of `wandb.init` that name the run, as its last attempt gave them."""
    return read_json(folder / _ADDRESS)


def note_address(folder: Path, address: dict[str, Any]) -> None:
    with suppress(OSError):  # A logger must never end a run.
        (folder / _ADDRESS).parent.mkdir(exist_ok=True)
        write_text(folder / _ADDRESS, json.dumps(address))


def is_confirmed(folder: Path, record: Digest) -> bool:
    """Whether the server has been seen to hold all of this record."""
    return read_json(folder / _CONFIRMED) == asdict(record)


def confirm(folder: Path, record: Digest) -> None:
    with suppress(OSError):  # The server is then asked again.
        write_text(folder / _CONFIRMED, json.dumps(asdict(record)))
