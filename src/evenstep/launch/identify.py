"""Finds the run ids of a sweep's jobs.

An id depends on the data. That is loaded in a child, so that what it starts, such as threads, does
not enter the process that the jobs are forked from.
"""

import multiprocessing
import signal
import sys
import traceback
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from evenstep.config.job import Job, Submission
from evenstep.config.user_code import targets_of
from evenstep.errors import UsageError
from evenstep.launch import submitted_code
from evenstep.launch.jobs import warm_up
from evenstep.launch.ranks import describe_death
from evenstep.launch.sharing import reading_of, share_data, watch_for_hazards
from evenstep.masking import masked
from evenstep.processes import START_METHOD, exit_with_parent

Identified = Job | UsageError | str
"""The job with its submission, what is wrong with its settings, or a traceback."""


def identify(jobs: Sequence[Job], earlier: Sequence[Job], is_preview: bool) -> list[Identified]:
    """Jobs that will be compared with `earlier` ones get the code that those got."""
    if not jobs:
        return []
    warm_up(*(job.settings for job in jobs))
    share_data(jobs)
    context: Any = multiprocessing.get_context(START_METHOD)
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_send_identified, args=(jobs, earlier, is_preview, sender))
    child.start()
    sender.close()
    try:
        found: list[Identified] = receiver.recv()
    except EOFError:
        child.join()
        found = [describe_death("The process that loads the data", child.exitcode)] * len(jobs)
    finally:
        child.kill()
        child.join()
    _check_same_data([job for job in found if isinstance(job, Job)], earlier)
    return found


def _send_identified(
    jobs: Sequence[Job], earlier: Sequence[Job], is_preview: bool, pipe: Connection
) -> None:
    import torch

    from evenstep.training.finding import Finder
    from evenstep.training.forecast import fitted
    from evenstep.training.inheritance import inherit
    from evenstep.training.preparing import Preparer
    from evenstep.training.summary import report_edits

    exit_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    known = {targets_of(job.settings): job.submission.code for job in earlier if job.submission}
    torch.set_num_threads(1)
    preparer, finder, edits, is_harmless = Preparer(), Finder(), list[str](), watch_for_hazards()
    found: dict[int, Identified] = {}
    objections: dict[str, tuple[str, ...]] = {"": ()}
    # Those that share their data follow each other, so that it is loaded once.
    for index, job in sorted(enumerate(jobs), key=lambda pair: repr(pair[1].settings.data)):
        if code := known.get(targets_of(job.settings)):
            submitted_code.import_from(code)
        try:
            experiment = preparer.prepare(job.settings, code)
            survives_fork = is_harmless()
            experiment.check_model()
            if job.settings.hardware.device_memory:
                fitted(experiment)
            run = finder.find(experiment)
            edits += [] if is_preview else finder.renew(experiment, run)
            # These depend only on the data and the weights, which most jobs share.
            shared = repr((reading_of(job), job.settings.init, job.settings.model))
            if not job.settings.fresh and run.folder.holds_work():
                shared = ""
            elif shared not in objections:
                objections[shared] = inherit(experiment, None).objections
        except UsageError as error:
            found[index] = error
        except (Exception, SystemExit):
            found[index] = masked(traceback.format_exc())
        else:
            submission = Submission(
                run.run_id,
                experiment.fingerprints,
                experiment.code,
                experiment.plan,
                experiment.key,
                experiment.inputs.values,
                str(run.folder.path),
                run.predecessor,
                survives_fork,
            )
            found[index] = replace(
                job,
                submission=submission,
                objections=(*job.objections, *experiment.objections, *objections[shared]),
            )
    report_edits(list(dict.fromkeys(edits)))
    sys.stdout.flush()
    pipe.send([found[index] for index in range(len(jobs))])


def _check_same_data(jobs: Sequence[Job], earlier: Sequence[Job]) -> None:
    from evenstep.training.inputs import ENCODING

    seen: dict[str, str] = {}
    for job in (*earlier, *jobs):
        assert job.submission
        fingerprint = job.submission.fingerprints.data + job.submission.values.get(ENCODING, "")
        if seen.setdefault(reading_of(job), fingerprint) != fingerprint:
            raise UsageError(
                "The data has changed since this search began, so its trials cannot be compared. "
                "The same command starts a search on the new data."
            )
