"""Sends what runs have not got to their store or to the Hub, for `evenstep sync` and for sweeps."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing

from evenstep.config.settings import Settings
from evenstep.errors import UsageError
from evenstep.remote.index import is_copy
from evenstep.remote.remotes import Remote
from evenstep.runs import uploads
from evenstep.runs.folder import RunFolder
from evenstep.runs.lock import Lock, LockedError
from evenstep.runs.uploads import Upload

log = logging.getLogger(__name__)


def sync(folders: Sequence[RunFolder]) -> bool:
    """Completes the uploads of these runs, and says whether all has arrived."""
    return all([_sync(folder) for folder in folders if not is_copy(folder)])  # noqa: C419


def send_missing(folder: RunFolder, settings: Settings, run_id: str) -> None:
    """Makes the uploads that `settings` ask for, unless the run has got there already."""
    wanted = uploads.uploads_of(settings, folder, run_id)
    _send(folder, settings, [u for u in wanted if not uploads.has_arrived(folder, u)])


def _sync(folder: RunFolder) -> bool:
    try:
        settings, result = folder.read_settings(), folder.read_result()
    except UsageError as error:
        if is_due := bool(uploads.unsent(folder)):
            log.error("%s cannot be sent: %s", folder.shown(), error)
        return not is_due
    if not result:
        if is_due := bool(uploads.unsent(folder)):
            log.error("%s cannot be sent: run its command to mend result.json.", folder.shown())
        return not is_due
    # A finished run may have been given another place since its settings were written.
    given = [*uploads.uploads_of(settings, folder, result.run_id)]
    given += [upload for upload, _ in uploads.noted(folder)]
    latest = {upload.kind: upload for upload in given}.values()
    # A copy is checked each time. A second push would bury what a later run has pushed there.
    due = [u for u in latest if u.kind == "copy" or not uploads.has_arrived(folder, u)]
    return _send(folder, settings, due)


def _send(folder: RunFolder, settings: Settings, due: Sequence[Upload]) -> bool:
    if not due:
        return True
    with ExitStack() as cleanup:
        try:
            cleanup.callback(Lock(folder.lock, "The run").release)
        except LockedError:
            return True  # A run that is running sends its own.
        remotes = [cleanup.enter_context(closing(Remote.open(u, settings, folder))) for u in due]
        return all([remote.finish() for remote in remotes])  # noqa: C419
