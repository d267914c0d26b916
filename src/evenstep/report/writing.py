"""From run folders to the report's files."""

import logging
from collections.abc import Iterable
from pathlib import Path

from evenstep.errors import UsageError
from evenstep.report import figures, formats, tables
from evenstep.report.cautions import cautions
from evenstep.report.comparison import Comparison, Question
from evenstep.report.page import MARK, render_page
from evenstep.report.records import read_records
from evenstep.runs.files import write_text
from evenstep.runs.folder import RunFolder

log = logging.getLogger(__name__)

PAGE = "index.html"

_FILES = (PAGE, "summary.csv", "summary.md", "summary.tex")


def compare(folders: Iterable[RunFolder], question: Question, may_fork: bool = False) -> Comparison:
    records, skipped = read_records(folders, may_fork)
    if not records:
        reasons = "".join(f"\n  {folder}: {reason}" for folder, reason in skipped.items())
        raise UsageError(
            f"There is no run that can be read. Name a folder that holds runs.{reasons}"
        )
    return Comparison(records, skipped, question)


def write_report(comparison: Comparison, out: Path, with_figures: bool) -> str:
    """Returns the table and the warnings, for a terminal."""
    found, conclusion = cautions(comparison), tables.conclusion(comparison)
    leaders, every = tables.leaders(comparison), tables.summary(comparison)
    texts = (
        render_page(comparison, found),
        formats.as_csv(every),
        formats.as_markdown(conclusion, leaders, found, every),
        formats.as_latex(leaders),
    )
    drawn = [
        out / "figures" / f"{name}{suffix}" for name in figures.NAMES for suffix in figures.SUFFIXES
    ]
    try:
        _check_is_ours(out, drawn)
        out.mkdir(parents=True, exist_ok=True)
        for name, text in zip(_FILES, texts, strict=True):
            write_text(out / name, text.encode(errors="replace").decode())
        for file in drawn:  # Those of an earlier report would pass for this one's.
            file.unlink(missing_ok=True)
        if with_figures:
            _draw_if_possible(comparison, out / "figures")
    except OSError as error:
        raise UsageError(
            f"{out} cannot be written ({error.strerror}). Choose another --out."
        ) from None
    return formats.for_terminal(leaders, found)


def _draw_if_possible(comparison: Comparison, folder: Path) -> None:
    try:
        figures.draw_figures(comparison, folder)
    except UsageError as error:  # Without the extra, the rest of the report is still of use.
        log.warning("%s", error)


def _check_is_ours(out: Path, drawn: list[Path]) -> None:
    taken = [file for file in (*(out / name for name in _FILES), *drawn) if file.exists()]
    if taken and not ((out / PAGE).is_file() and MARK.encode() in (out / PAGE).read_bytes()[:500]):
        raise UsageError(
            f"{taken[0]} is not from a report, and would be overwritten. Choose another --out."
        )
