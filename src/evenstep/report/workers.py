"""Spreads a report's work over the cores."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from evenstep.processes import START_METHOD, exit_with_parent

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_WORKERS = 4
"""A login node's cores are shared."""

_work: Callable[[Any], Any]


def map_on_cores(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Workers are forked, so `work` and what it refers to need no copying."""
    count = min(os.cpu_count() or 1, _MOST_WORKERS, len(items))
    if count < 2 or START_METHOD != "fork":
        return list(map(work, items))
    context = multiprocessing.get_context(START_METHOD)
    with ProcessPoolExecutor(count, context, _start, (work,)) as pool:
        return list(pool.map(_do, items, chunksize=1 + len(items) // 32))


def _start(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    exit_with_parent()


def _do(item: Any) -> Any:
    return _work(item)
