"""`evenstep sync`: sends what runs have not got to their store or to the Hub."""

from collections.abc import Sequence
from contextlib import ExitStack, closing

from evenstep.errors import UsageError
from evenstep.remote.remotes import Remotes
from evenstep.runs.folder import RunFolder
from evenstep.runs.lock import Lock, LockedError


def sync(folders: Sequence[RunFolder]) -> bool:
    """Whether all has arrived. A run that is running sends its own."""
    return all([_send(folder) for folder in folders])  # noqa: C419


def _send(folder: RunFolder) -> bool:
    try:
        settings, result = folder.read_settings(), folder.read_result()
    except UsageError:
        return True
    if not result or not (settings.checkpoint.copy_to or settings.hub.repo):
        return True
    with ExitStack() as cleanup:
        try:
            cleanup.callback(Lock(folder.lock, "The run").release)
        except LockedError:
            return True
        return cleanup.enter_context(closing(Remotes(settings, folder, result.run_id))).finish()
