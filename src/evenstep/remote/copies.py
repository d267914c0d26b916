"""Looks up the copies in a store, so that a new run does not take the id of one that is there."""

from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from evenstep.config.settings import Settings
from evenstep.remote.courier import Courier, RemoteError
from evenstep.runs.folder import RunFolder


class Copies:
    """The copies below `checkpoint.copy_to`. Each experiment's are listed once."""

    def __init__(self) -> None:
        self._ids: dict[str, set[str]] = {}

    def description_of(self, settings: Settings, run_id: str) -> RunFolder | None:
        """Returns a local folder with the record of the copy's inputs, if there is a copy."""
        if not settings.checkpoint.copy_to:
            return None
        url = f"{settings.checkpoint.copy_to}/{settings.name}"
        if url not in self._ids:
            self._ids[url] = set(_ask("fetching.children", url) or ())
        path = run_id in self._ids[url] and _ask("fetching.describe", f"{url}/{run_id}")
        return RunFolder(Path(path)) if path else None


def _ask(errand: str, url: str) -> Any:
    # A store that does not answer is reported when the run starts.
    with closing(Courier()) as courier, suppress(RemoteError):
        return courier.ask(errand, url=url)
    return None
