"""From an exception on one rank to the reason that the run records."""

import logging
import re
from pathlib import Path

from evenstep.engine.world import is_peer_failure
from evenstep.errors import listing
from evenstep.masking import masked
from evenstep.runs.result import PEER_FAILED, Ending, Status
from evenstep.runs.roll_call import RollCall

log = logging.getLogger(__name__)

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
