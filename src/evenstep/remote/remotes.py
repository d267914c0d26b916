"""What a run's main rank does about `checkpoint.copy_to` and `hub`."""

import logging
from functools import partial
from typing import NamedTuple

from evenstep.config.models import HuggingFace
from evenstep.config.settings import Settings
from evenstep.errors import UsageError, needs
from evenstep.remote.contents import local_checkpoints
from evenstep.remote.courier import Courier, RemoteError
from evenstep.remote.holding import hold
from evenstep.remote.sender import Sender
from evenstep.runs import uploads
from evenstep.runs.checkpoints import place_checkpoints
from evenstep.runs.folder import RunFolder
from evenstep.runs.uploads import Upload

log = logging.getLogger(__name__)


class Remote(NamedTuple):
    """One place that a run is sent to, with the process and the thread that send it."""

    upload: Upload
    folder: RunFolder
    courier: Courier
    sender: Sender

    @staticmethod
    def open(upload: Upload, settings: Settings, folder: RunFolder) -> "Remote":
        courier, path = Courier(), str(folder.path.absolute())
        if upload.kind == "copy":
            send = partial(courier.ask, "copying.upload", url=upload.to["url"], path=path)
        else:
            order = {"hub": upload.to, "is_pretrained": isinstance(settings.model, HuggingFace)}
            send = partial(courier.ask, "pushing.push", path=path, **order)
        return Remote(upload, folder, courier, Sender(upload.title, courier, send))

    def finish(self) -> bool:
        """Sends the run as it is now, notes the outcome in its folder, and says if it arrived."""
        if not self.upload.has_content(self.folder):
            return True
        if uploads.has_arrived(self.folder, self.upload):  # An outage does not undo that.
            return self.sender.finish() is None
        uploads.note(self.folder, self.upload, uploads.CUT_SHORT)
        uploads.note(self.folder, self.upload, problem := self.sender.finish())
        return problem is None

    def close(self) -> None:
        self.sender.close()


class Remotes:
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
        except RemoteError as error:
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
        """Notes the uploads as due, and sends what an earlier start may have left unsent."""
        uploads.forget(self._folder)
        for remote in self._all.values():
            uploads.note(self._folder, remote.upload, uploads.CUT_SHORT)
        if self._copy and local_checkpoints(self._folder):
            self._copy.sender.request()
        if self._push:
            self._push.sender.request()

    def saved(self) -> None:
        if self._copy:
            self._copy.sender.request()
        if self._push and self._settings.hub.push != "end":
            if self._settings.hub.push == "all_checkpoints":
                self._hold_newest()
            self._push.sender.request()

    def finish(self) -> None:
        """Waits for each upload. `uploads.unsent` then tells of those that failed."""
        for remote in self._all.values():
            remote.finish()

    def close(self) -> None:
        for remote in self._all.values():
            remote.close()

    def _restore(self, copy: Remote) -> bool:
        url, path = copy.upload.to["url"], str(self._folder.path.absolute())
        if not self._settings.fresh:
            step = copy.courier.ask("restoring.restore", url=url, path=path)
            if step is not None:
                uploads.forget(self._folder)  # What has arrived is an earlier step.
                log.info("Took step %s from the copy in %s.", f"{step:,}", url)
                return True
        elif copy.courier.ask("restoring.exists", url=url, path=path):
            raise UsageError(
                f"fresh=true would overwrite the copy in {url}. Choose another name or "
                "checkpoint.copy_to, or leave fresh out to go on from the copy."
            )
        return False

    def _hold_newest(self) -> None:
        checkpoints = local_checkpoints(self._folder)
        try:
            hold(checkpoints[max(checkpoints)])
        except OSError as error:
            log.warning("Step %d may not reach the Hub: %s", max(checkpoints), error)
