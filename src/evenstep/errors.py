"""The errors that users see, and help with wording them."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from evenstep.masking import masked


class UsageError(Exception):
    """Bad settings or input. Shown without a traceback; the command exits with code 2."""

    def __init__(self, message: object) -> None:
        super().__init__(without_credentials(str(message)))


class RunError(Exception):
    """A run that was started from Python has failed. `runs` has all those of the same call."""

    def __init__(self, message: str, runs: Iterable[Any] = ()) -> None:
        super().__init__(message)
        self.runs = list(runs)


def without_credentials(text: str) -> str:
    """Hides secrets, a URL's password and its query. Under HTTP, the user may be a token too."""
    text = masked(text)
    text = re.sub(
        r"(?<=://)(?:[^\s/:@]*+:\S*|(?:(?<=http://)|(?<=https://))[^\s/]*)@", "***@", text
    )
    return re.sub(r"(://[^\s?]{0,2000}+\?)\S*[^\s:]", r"\1***", text)


def needs(module: str, extra: str, purpose: str) -> Any:
    """Imports an optional library, or says which extra installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{purpose} needs {error.name}, which is not installed. In Evenstep's clone, run: "
            f'pip install ".[{extra}]"'
        ) from None


@contextmanager
def explaining(expected: str) -> Iterator[None]:
    """Lets an exception from a user's code end its traceback with what was expected of that."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        if not hasattr(error, "__notes__"):
            error.add_note(expected)
        raise


def closest(word: str, options: Iterable[str]) -> str | None:
    by_lower_case = {option.lower(): option for option in options}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.7)
    return by_lower_case[matches[0]] if matches else None


def listing(items: Iterable[object], limit: int = 20) -> str:
    words = [str(item) for item in items]
    more = f" and {len(words) - limit:,} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + more


def choices(word: str, options: Iterable[str]) -> str:
    """Returns the sentences that follow "there is no such thing as `word`"."""
    options = list(options)
    guess = closest(word, options)
    return (f"Did you mean {guess}? " if guess else "") + f"The choices are: {listing(options)}."
