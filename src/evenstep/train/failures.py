"""Turns an exception on one rank into the reason that the run records."""

import logging
import re
import time
from contextlib import suppress
from pathlib import Path

from evenstep.errors import listing
from evenstep.masking import masked
from evenstep.parallel.world import is_peer_failure
from evenstep.runs.result import PEER_FAILED, Ending, Status

log = logging.getLogger(__name__)


# After a time-out, which ranks are at fault: those that never notice it.
#
# The ranks cannot ask each other any more, so each one that notices leaves a file in a shared
# folder.


_PATIENCE_SECONDS = 5.0
_LEAST_SECONDS = 1.0
"""The last rank may have begun to wait just after this one."""


class RollCall:
    def __init__(self, place: Path, rank: int, ranks: int) -> None:
        self._folder = place / ".roll-call.partial"  # The next start removes what is named so.
        self._rank, self._ranks = rank, ranks

    def answer(self) -> None:
        with suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            (self._folder / str(self._rank)).touch()

    def absent(self) -> list[int]:
        """Empty if all have answered, or if the folder cannot be written."""
        started = time.monotonic()
        while True:
            present = {file.name for file in self._folder.glob("*")}
            absent = [rank for rank in range(self._ranks) if str(rank) not in present]
            if not absent or self._rank in absent:
                return []
            patience = _LEAST_SECONDS if len(absent) == 1 else _PATIENCE_SECONDS
            if time.monotonic() - started > patience:
                return absent
            time.sleep(0.05)


# From an exception on one rank to the reason that the run records.


_TIMED_OUT = re.compile(r"Timed out|Application timeout|[Ww]ait timeout")


def report_failure(error: BaseException, rank: int, ranks: int, shared: Path | None) -> Ending:
    """`shared` is a folder that all ranks see, if they know of one yet."""
    message = masked(str(error)).strip().partition("\n")[0]
    is_consequence = ranks > 1 and is_peer_failure(error)
    has_waited = ranks > 1 and isinstance(error, RuntimeError) and _TIMED_OUT.search(message)
    roll_call = RollCall(shared, rank, ranks) if shared else None
    if roll_call and (is_consequence or has_waited):
        roll_call.answer()
    if is_consequence:
        return Ending(Status.FAILED, PEER_FAILED)
    where = f" on rank {rank}" * (ranks > 1)
    log.error("The run failed%s:", where, exc_info=error)
    if not has_waited:
        return Ending(Status.FAILED, f"{type(error).__name__}{where}: {message}")
    reason = _explain_wait(rank, roll_call.absent() if roll_call else [])
    log.error("The run failed: %s.", reason)
    return Ending(Status.FAILED, reason)


def _explain_wait(rank: int, absent: list[int]) -> str:
    if absent:
        who = f"rank{'s' * (len(absent) > 1)} {listing(absent)}"
        return f"{who} did not answer within parallel.timeout, being stopped, hung or too slow"
    return (
        f"the other ranks did not answer rank {rank} within parallel.timeout. Under FSDP, this "
        "happens if ranks skip different blocks; name the model's class in parallel.wrap then"
    )
