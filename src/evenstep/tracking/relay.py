"""Passes progress and exceptions from a run's processes to the Python program that started them.

They meet in a temporary folder of the caller's, which an environment variable names.
"""

import ast
import io
import json
import os
import pickle
import pkgutil
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import NamedTuple, Self

from evenstep.errors import RunError
from evenstep.masking import masked

VARIABLE = "EVENSTEP_CALLER"
_PROGRESS = "progress.json"


def _caller() -> Path | None:
    return Path(os.environ[VARIABLE]) if VARIABLE in os.environ else None


def prints_to_caller() -> bool:
    """Returns whether Python has started this process, and its output goes there, not to a log."""
    return _caller() is not None and not Path("/dev/fd/2").is_file()


# Progress


class Bar(NamedTuple):
    """One line of progress."""

    label: str
    step: int
    steps: int | None
    status: str


def ask_for_progress(folder: Path) -> None:
    (folder / _PROGRESS).write_text("[]", encoding="utf-8")


def wants_progress() -> bool:
    folder = _caller()
    return bool(folder and prints_to_caller() and (folder / _PROGRESS).exists())


def send_progress(bars: list[Bar]) -> None:
    if folder := _caller():
        with suppress(OSError):
            (draft := folder / "progress.partial").write_text(json.dumps(bars), encoding="utf-8")
            draft.replace(folder / _PROGRESS)


def read_progress(folder: Path) -> list[Bar]:
    return [Bar(*bar) for bar in json.loads((folder / _PROGRESS).read_bytes())]


# Exceptions


def send_exception(error: BaseException) -> None:
    """Leaves an exception for the caller to raise, if Python has started this run."""
    if folder := _caller():
        with suppress(OSError):  # A Slurm job outlives its caller.
            draft = folder / f"{time.time_ns()}-{os.getpid()}.partial"
            draft.write_bytes(pickle.dumps(_Raised.of(error, depth=0)))
            draft.replace(draft.with_suffix(".error"))


def first_exception(folder: Path) -> Exception | None:
    """Returns the first exception that was sent, with its traceback and its causes."""
    files = sorted(folder.glob("*.error"))
    return pickle.loads(files[0].read_bytes()).rebuilt() if files else None


@dataclass(frozen=True)
class _Raised:
    """An exception with what pickle leaves out of it."""

    pickled: bytes
    summary: str
    frames: list[tuple[traceback.FrameSummary, int]]
    """Each with the first line of its function."""
    cause: Self | None
    is_direct_cause: bool

    @classmethod
    def of(cls, error: BaseException, depth: int) -> Self:
        summary, pickled = "".join(traceback.format_exception_only(error)).strip(), io.BytesIO()
        if masked(summary) == summary:  # Otherwise it would show a secret.
            with suppress(Exception):
                _ByName(pickled).dump(error)
        starts = (f.f_code.co_firstlineno for f, _ in traceback.walk_tb(error.__traceback__))
        frames = list(zip(traceback.extract_tb(error.__traceback__), starts, strict=False))
        earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        cause = cls.of(earlier, depth + 1) if earlier and depth < 10 else None
        return cls(pickled.getvalue(), masked(summary), frames, cause, bool(error.__cause__))

    def rebuilt(self) -> Exception:
        error: object = None
        with suppress(Exception):
            error = _FromName(io.BytesIO(self.pickled)).load()
        if not isinstance(error, Exception):  # `SystemExit` would end the caller.
            error = RunError(self.summary)
        if self.cause:
            link = "__cause__" if self.is_direct_cause else "__context__"
            setattr(error, link, self.cause.rebuilt())
        below = None
        for frame, start in reversed(self.frames):
            below = _traceback_at(frame, start, below)
        return error.with_traceback(below)


def _traceback_at(
    frame: traceback.FrameSummary, start: int, below: TracebackType | None
) -> TracebackType:
    """Returns a traceback's entry for a place in the source, by raising there."""
    line, column = frame.lineno or start, frame.colno or 0
    statement = ast.Raise(ast.Name("LookupError", ast.Load()))
    statement.lineno = line - start + 1
    statement.end_lineno = (frame.end_lineno or line) - start + 1
    statement.col_offset, statement.end_col_offset = column, frame.end_colno or column
    module = ast.fix_missing_locations(ast.Module([statement], []))
    code = compile(module, frame.filename, "exec")
    try:
        exec(code.replace(co_name=frame.name, co_qualname=frame.name, co_firstlineno=start), {})
    except LookupError as error:
        entry = error.__traceback__ and error.__traceback__.tb_next
    assert entry
    return TracebackType(below, entry.tb_frame, entry.tb_lasti, line)


class _ByName(pickle.Pickler):
    """Pickles a class of the caller's `__main__` by its name, which this process does not have."""

    def persistent_id(self, value: object) -> str | None:
        is_callers = isinstance(value, type) and value.__module__ == "__main__"
        return f"__main__:{value.__qualname__}" if is_callers else None  # type: ignore[attr-defined]


class _FromName(pickle.Unpickler):
    def persistent_load(self, name: str) -> object:
        return pkgutil.resolve_name(name)
