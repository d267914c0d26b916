"""Which code a run was made with."""

import os
import platform
import subprocess

import evenstep


def versions(**libraries: str) -> dict[str, str]:
    return {"evenstep": evenstep.__version__, "python": platform.python_version(), **libraries}


def git_commit() -> str | None:
    """The working folder's commit, with `-dirty` if tracked files have changed since."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        answer = subprocess.run(
            command, capture_output=True, encoding="utf-8", timeout=5, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return answer.stdout.strip()


def slurm_job_id() -> str | None:
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")
