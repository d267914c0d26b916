"""A local sweep's jobs share the data of the process that they are forked from."""

import gc
import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from evenstep.config.job import Job
from evenstep.config.problem import BuiltInData
from evenstep.launch import submitted_code
from evenstep.processes import START_METHOD

_FEWEST_JOBS = 3
"""Two load it side by side in the same time."""


def reading_of(job: Job) -> str:
    """The task and a pretrained model's tokenizer have a say in how files are read."""
    settings = job.settings
    return repr((settings.data, settings.task, getattr(settings.model, "pretrained", None)))


def watch_for_hazards() -> Callable[[], bool]:
    """Gives a test that nothing has come up since which a fork would break or share.

    That is a thread, an open file with its position, a process, or a GPU's driver.
    """
    import torch

    if START_METHOD != "fork":
        return lambda: False
    before = _held()
    return lambda: _held() <= before and not torch.cuda.is_initialized()


def _held() -> set[str]:
    held = {thread.name for thread in Path("/proc/self/task").iterdir()}
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            held.add(str(descriptor.readlink()))
    with suppress(OSError):
        held |= {*Path(f"/proc/self/task/{os.getpid()}/children").read_text("utf-8").split()}
    return held


def share_data(jobs: Sequence[Job]) -> None:
    """That of the most jobs. The others load their own."""
    import torch

    from evenstep.training.preparing import keep_for_forks

    able = list(filter(_survives_fork, jobs)) if START_METHOD == "fork" else []
    for reading, count in Counter(map(reading_of, able)).most_common(1):
        job = next(job for job in able if reading_of(job) == reading)
        if count >= _FEWEST_JOBS:
            _usual_threads()
            torch.set_num_threads(1)  # A fork after OpenMP has started its threads hangs.
            if job.submission:
                submitted_code.import_from(job.submission.code)
            with suppress(Exception, SystemExit):  # Each job then finds the error, and records it.
                keep_for_forks(job.settings)
            sys.stdout.flush()
            gc.freeze()


def restore_threads() -> None:
    """For jobs that are forked from here and are not told their number of threads."""
    import torch

    if torch.get_num_threads() != _usual_threads():
        torch.set_num_threads(_usual_threads())


@cache
def _usual_threads() -> int:
    """As they were at the first call."""
    import torch

    return torch.get_num_threads()


def _survives_fork(job: Job) -> bool:
    """Of other data, that is known only once it has been loaded for the run id."""
    is_known = job.submission is not None and job.submission.data_survives_fork
    return is_known or isinstance(job.settings.data, BuiltInData)
