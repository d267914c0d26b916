"""The arguments and the ways of printing that several commands share."""

import os
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from evenstep.cli import COMMANDS


def make_parser(command: str) -> ArgumentParser:
    summary = COMMANDS[command][1]
    return ArgumentParser(
        f"evenstep {command}",
        description=f"{summary[0].upper()}{summary[1:]}.",
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def add_overrides(parser: ArgumentParser) -> None:
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="an experiment, groups and settings: +experiment=digits optimizer=lion seed=1",
    )
    parser.add_argument(
        "-cd",
        "--config-dir",
        action="append",
        default=[],
        type=Path,
        metavar="DIR",
        help="a folder with your own experiment/ and group files; ./conf needs no flag",
    )


def add_run(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder, or a checkpoint in it")
    parser.add_argument("--best", action="store_true", help="the best checkpoint, not the last")


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON value and nothing else")


def print_text(text: str, end: str = "\n") -> None:
    """Prints a user's text, escaping what the locale cannot show."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end=end)


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keeps standard output for the answer, whatever a user's code or a library prints."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
