"""What is handed to a process that is to train."""

from dataclasses import dataclass

from evenstep.config.identity import Fingerprints
from evenstep.config.plan import Plan
from evenstep.config.settings import PLACEMENT, Settings
from evenstep.config.user_code import Snapshot


@dataclass(frozen=True)
class Submission:
    """What was known of a job when it was queued. It runs as it was then."""

    run_id: str
    fingerprints: Fingerprints
    code: Snapshot
    plan: Plan
    data_survives_fork: bool = False
    pause_at: int | None = None
    """A step at which to validate and pause, for a search to compare its trials there."""


@dataclass(frozen=True)
class Job:
    settings: Settings
    arguments: tuple[str, ...] = ()
    """What to pass to `evenstep run` to get these settings."""
    notes: tuple[str, ...] = ()
    submission: Submission | None = None
    in_eval_mode: bool = False
    """Train without dropout and batch statistics, for `evenstep check` to see past them."""
    objections: tuple[str, ...] = ()
    """Reasons to refuse a run that has not begun. A stored run goes on in spite of them."""


def recorded_arguments(job: Job) -> tuple[str, ...]:
    """Without those that say where the run goes."""
    return tuple(text for text in job.arguments if key_of(text) not in PLACEMENT)


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+")
