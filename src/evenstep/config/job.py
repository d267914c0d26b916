"""What is handed to a process that is to train."""

from dataclasses import dataclass

from evenstep.config.identity import Fingerprints
from evenstep.config.plan import Plan
from evenstep.config.settings import PLACEMENT, Settings
from evenstep.config.user_code import Snapshot


@dataclass(frozen=True)
class Predecessor:
    """The stored run that a new one supersedes: it has the same settings, and other inputs."""

    folder: str
    state: str
    """Such as `is paused at step 3`."""
    changes: str
    is_only_edited: bool

    def explain(self, others: int = 0) -> str:
        """Returns the message for it, and for so many `others` that have seen the same changes."""
        more = f" So do {others:,} more of the sweep's runs." * bool(others)
        more = " So does 1 more of the sweep's runs." if others == 1 else more
        new, it = ("These are new runs", "those") if others else ("This is a new run", "that one")
        remedy = f" To keep {it} instead, with the new code, add accept_edits=true."
        return (
            f"The run in {self.folder} {self.state}, and has the same settings.{more} Since then, "
            f"{self.changes}. {new}.{remedy * self.is_only_edited}"
        )


@dataclass(frozen=True)
class Submission:
    """What was known of a job when it was queued. It runs as it was then."""

    run_id: str
    fingerprints: Fingerprints
    code: Snapshot
    plan: Plan
    key: str
    """The id that the settings and fingerprints give. A later version has another `run_id`."""
    values: dict[str, str]
    """As in the record of its inputs."""
    folder: str
    predecessor: Predecessor | None = None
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
