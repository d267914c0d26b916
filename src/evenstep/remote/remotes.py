"""Uploads a run to `checkpoint.copy_to` and to the Hub, beside training or afterwards."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import NamedTuple

from evenstep.config.models import HuggingFace
from evenstep.config.settings import Settings
from evenstep.errors import UsageError, needs
from evenstep.remote import copies, hub
from evenstep.remote.contents import local_checkpoints
from evenstep.runs import uploads
from evenstep.runs.checkpoints import place_checkpoints
from evenstep.runs.folder import RunFolder
from evenstep.runs.lock import Lock, LockedError
from evenstep.runs.uploads import Upload
from evenstep.worker import NoLoginError, WorkerError, WorkerProcess

log = logging.getLogger(__name__)


class Remotes:
    """The uploads of a training run, which its main rank tells of its start, saves and end."""

    def __init__(self, settings: Settings, folder: RunFolder, run_id: str) -> None:
        self._settings, self._folder = settings, folder
        wanted = uploads.uploads_of(settings, folder, run_id)
        self._all = {upload.kind: Remote.open(upload, settings, folder) for upload in wanted}
        self._copy, self._push = self._all.get("copy"), self._all.get("hub")

    def prepare(self) -> bool:
        """Fills the folder from the copy if that is further on, and says whether it did."""
        checkpoint = self._settings.checkpoint
        if self._push:
            needs("huggingface_hub", "huggingface", "hub.repo")
        if not self._copy or self._folder.final_result():
            return False
        if self._folder.checkpoints.is_symlink():  # Nothing may land in another run's folder.
            place_checkpoints(self._folder.checkpoints, checkpoint.folder, checkpoint.prefix)
        try:
            return self._restore(self._copy)
        except WorkerError as error:
            problem = f"checkpoint.copy_to={checkpoint.copy_to} cannot be used"
            if not local_checkpoints(self._folder):
                raise UsageError(
                    f"{problem}: {error}. The run has no checkpoint here and may have one there, "
                    "so it is not started. Run the same command when the store works, or start "
                    "without a copy by checkpoint.copy_to=null."
                ) from None
            log.warning("%s: %s. The run goes on from its own folder.", problem, error)
            return False

    def start(self) -> None:
        """Notes the uploads as due, and sends what an earlier attempt may have left unsent."""
        uploads.forget(self._folder)
        for remote in self._all.values():
            uploads.note(self._folder, remote.upload, uploads.CUT_SHORT)
        if self._copy and local_checkpoints(self._folder):
            self._copy.uploader.request()
        if self._push:
            self._push.uploader.request()

    def saved(self) -> None:
        """Starts the uploads that follow a new checkpoint."""
        if self._copy:
            self._copy.uploader.request()
        if self._push and self._settings.hub.push != "end":
            if self._settings.hub.push == "all_checkpoints":
                self._pin_newest()
            self._push.uploader.request()

    def finish(self) -> None:
        """Waits for each upload. `uploads.unsent` then tells of those that failed."""
        for remote in self._all.values():
            remote.finish()

    def close(self) -> None:
        for remote in self._all.values():
            remote.close()

    def _restore(self, copy: "Remote") -> bool:
        url, path = copy.upload.to["url"], str(self._folder.path.absolute())
        if not self._settings.fresh:
            step = copy.worker.call(copies.restore, url, path)
            if step is not None:
                uploads.forget(self._folder)  # What has arrived is an earlier step.
                log.info("Took step %s from the copy in %s.", f"{step:,}", url)
                return True
        elif copy.worker.call(copies.exists, url, path):
            raise UsageError(
                f"fresh=true would overwrite the copy in {url}. Choose another name or "
                "checkpoint.copy_to, or leave fresh out to go on from the copy."
            )
        return False

    def _pin_newest(self) -> None:
        checkpoints = local_checkpoints(self._folder)
        try:
            hub.pin(checkpoints[max(checkpoints)])
        except OSError as error:
            log.warning("Step %d may not reach the Hub: %s", max(checkpoints), error)


class Remote(NamedTuple):
    """One place that a run is sent to, with the process and the thread that send it."""

    upload: Upload
    folder: RunFolder
    worker: WorkerProcess
    uploader: "BackgroundUploader"

    @staticmethod
    def open(upload: Upload, settings: Settings, folder: RunFolder) -> "Remote":
        worker, path = WorkerProcess(), str(folder.path.absolute())
        send: Callable[[], None]
        if upload.kind == "copy":
            send = partial(worker.call, copies.upload, upload.to["url"], path)
        else:
            is_pretrained = isinstance(settings.model, HuggingFace)
            send = partial(worker.call, hub.push, path, upload.to, is_pretrained)
        return Remote(upload, folder, worker, BackgroundUploader(upload.title, worker, send))

    def finish(self) -> bool:
        """Sends the run as it is now, notes the outcome in its folder, and says if it arrived."""
        if not self.upload.has_content(self.folder):
            return True
        if uploads.has_arrived(self.folder, self.upload):  # An outage does not undo that.
            return self.uploader.finish() is None
        uploads.note(self.folder, self.upload, uploads.CUT_SHORT)
        uploads.note(self.folder, self.upload, problem := self.uploader.finish())
        return problem is None

    def close(self) -> None:
        self.uploader.close()


class BackgroundUploader:
    """Repeats one upload in a thread. Requests that come during an upload become one."""

    def __init__(self, title: str, worker: WorkerProcess, send: Callable[[], object]) -> None:
        """`title` begins a sentence, as in "The copy to s3://bucket"."""
        self._title, self._worker, self._send = title, worker, send
        self._changed = threading.Condition()
        self._is_wanted = self._is_busy = self._is_closed = self._has_asked_for_login = False
        self._failure: str | None = None

    def request(self) -> None:
        """Asks for an upload, and returns at once."""
        with self._changed:
            self._is_wanted = True
            if not self._is_busy:
                self._is_busy = True
                # Not in the thread, where a data worker's fork could catch it half started.
                with suppress(OSError):
                    self._worker.start()
                threading.Thread(target=self._work, daemon=True, name="uploader").start()

    def finish(self) -> str | None:
        """Sends the run as it is now. Returns why that failed, if it did."""
        with self._changed:
            self._is_wanted = False
            self._changed.wait_for(lambda: not self._is_busy)
        try:
            self._send()
        except NoLoginError as error:
            self._ask_for_login(error)
            return str(error)
        except WorkerError as error:
            log.warning(
                "%s is incomplete: %s. The run's folder is whole, and the same command or "
                "`evenstep sync` sends the rest.",
                self._title,
                error,
            )
            return str(error)
        log.info("%s is up to date.", self._title)
        return None

    def close(self) -> None:
        with self._changed:
            self._is_wanted, self._is_closed = False, True
        self._worker.close()

    def _work(self) -> None:
        while self._take_request():
            try:
                self._send()
            except NoLoginError as error:
                self._ask_for_login(error)
            except Exception as error:
                if not self._failure and not self._is_closed:
                    log.warning("%s failed: %s. The next save tries again.", self._title, error)
                self._failure = str(error)
            else:
                if self._failure:
                    log.info("%s works again.", self._title)
                self._failure = None

    def _ask_for_login(self, error: NoLoginError) -> None:
        """Warns only once. Each save tries again, since a login may come during training."""
        if not self._has_asked_for_login:
            self._has_asked_for_login = True
            log.warning(
                "%s is left out: %s, and `evenstep sync` sends it. Training is not affected.",
                self._title,
                error,
            )

    def _take_request(self) -> bool:
        with self._changed:
            self._is_busy, self._is_wanted = self._is_wanted, False
            self._changed.notify_all()
            return self._is_busy


# Uploads without training, for `evenstep sync` and for sweeps.


def sync(folders: Sequence[RunFolder]) -> bool:
    """Completes the uploads of these runs, and says whether all has arrived."""
    return all([_sync(folder) for folder in folders if not copies.is_copy(folder)])  # noqa: C419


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
