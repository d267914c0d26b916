"""Turns an exception on one rank into the reason that the run records."""

import logging
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import TracebackType

from evenstep.errors import listing
from evenstep.masking import masked
from evenstep.parallel.world import is_peer_failure
from evenstep.runs.result import PEER_FAILED, Ending, Status
from evenstep.tracking import relay
from evenstep.tracking.logs import FILE_ONLY

log = logging.getLogger(__name__)

_TIMED_OUT = re.compile(r"Timed out|Application timeout|[Ww]ait timeout")
_ANSWERS = ".roll-call.partial"  # The next attempt removes what is named so.
_PATIENCE_SECONDS = 5.0
_LEAST_SECONDS = 1.0
"""The last rank may have begun to wait just after this one."""


def report_failure(error: BaseException, rank: int, ranks: int, shared: Path | None) -> Ending:
    """Logs an exception, and returns the ending. `shared` is a folder that all ranks see."""
    message = masked(str(error)).strip().partition("\n")[0]
    is_consequence = ranks > 1 and is_peer_failure(error)
    has_waited = ranks > 1 and isinstance(error, RuntimeError) and _TIMED_OUT.search(message)
    # The ranks cannot ask each other any more, so each one that notices leaves a file.
    answers = shared / _ANSWERS if shared else None
    if answers and (is_consequence or has_waited):
        with suppress(OSError):
            answers.mkdir(exist_ok=True)
            (answers / str(rank)).touch()
    if is_consequence:
        return Ending(Status.FAILED, PEER_FAILED)
    where = f" on rank {rank}" * (ranks > 1)
    relay.send_exception(error.with_traceback(_from_users_code(error)))
    extra = FILE_ONLY if relay.prints_to_caller() else None  # The caller raises it.
    log.error("The run failed%s:", where, exc_info=error, extra=extra)
    if not has_waited:
        return Ending(Status.FAILED, f"{type(error).__name__}{where}: {message}")
    reason = _explain_wait(rank, _unresponsive_ranks(answers, rank, ranks) if answers else [])
    log.error("The run failed: %s.", reason)
    return Ending(Status.FAILED, reason)


def _from_users_code(error: BaseException) -> TracebackType | None:
    """Returns the traceback from where the engine last called a user's code, or else all of it."""
    start, link, is_called = error.__traceback__, error.__traceback__, False
    while link:
        package = link.tb_frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "evenstep":
            is_called = True
        elif is_called and package not in ("torch", *sys.stdlib_module_names):
            start, is_called = link, False
        link = link.tb_next
    return start


def _unresponsive_ranks(answers: Path, rank: int, ranks: int) -> list[int]:
    """Returns the ranks that never notice a time-out, or none if the folder cannot be written."""
    started = time.monotonic()
    while True:
        present = {file.name for file in answers.glob("*")}
        absent = [other for other in range(ranks) if str(other) not in present]
        if not absent or rank in absent:
            return []
        patience = _LEAST_SECONDS if len(absent) == 1 else _PATIENCE_SECONDS
        if time.monotonic() - started > patience:
            return absent
        time.sleep(0.05)


def _explain_wait(rank: int, absent: list[int]) -> str:
    if absent:
        who = f"rank{'s' * (len(absent) > 1)} {listing(absent)}"
        return f"{who} did not answer within parallel.timeout, being stopped, hung or too slow"
    return (
        f"the other ranks did not answer rank {rank} within parallel.timeout. Under FSDP, this "
        "happens if ranks skip different blocks; name the model's class in parallel.wrap then"
    )
