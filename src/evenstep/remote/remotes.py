"""What a run's main rank does about `checkpoint.copy_to` and `hub`."""

import logging
from functools import partial

from evenstep.config.problem import HuggingFace
from evenstep.config.settings import Settings
from evenstep.errors import UsageError, needs
from evenstep.remote.contents import local_checkpoints
from evenstep.remote.courier import Courier, RemoteError
from evenstep.remote.holding import hold
from evenstep.remote.sender import Sender
from evenstep.runs.folder import RunFolder
from evenstep.runs.naming import shared_name

log = logging.getLogger(__name__)


class Remotes:
    def __init__(self, settings: Settings, folder: RunFolder, run_id: str) -> None:
        self._settings, self._folder = settings, folder
        self._copy: Sender | None = None
        self._push: Sender | None = None
        path = str(folder.path.absolute())
        if place := settings.checkpoint.copy_to:
            self._url, self._courier = f"{place}/{shared_name(settings, folder, run_id)}", Courier()
            upload = partial(self._courier.ask, "copying.upload", url=self._url, path=path)
            self._copy = Sender(f"The copy in {self._url}", self._courier, upload)
        if settings.hub.repo:
            courier, is_pretrained = Courier(), isinstance(settings.model, HuggingFace)
            order = {"path": path, "hub": settings.hub.model_dump(), "is_pretrained": is_pretrained}
            push = partial(courier.ask, "pushing.push", **order)
            self._push = Sender(f"The push to hub.repo={settings.hub.repo}", courier, push)

    def prepare(self) -> None:
        """Before the folder is read: fills it from the copy, if that is further on."""
        if self._push:
            needs("huggingface_hub", "huggingface", "hub.repo")
        if not self._copy or self._folder.final_result():
            return
        try:
            self._restore()
        except RemoteError as error:
            problem = f"checkpoint.copy_to={self._settings.checkpoint.copy_to} cannot be used"
            if not local_checkpoints(self._folder):
                raise UsageError(
                    f"{problem}: {error}. The run has no checkpoint here and may have one there, "
                    "so it is not started. Run the same command when the store works, or start "
                    "without a copy by checkpoint.copy_to=null."
                ) from None
            log.warning("%s: %s. The run goes on from its own folder.", problem, error)

    def start(self) -> None:
        """Sends what an earlier start may have left unsent."""
        if self._copy and local_checkpoints(self._folder):
            self._copy.request()
        if self._push:
            self._push.request()

    def saved(self) -> None:
        if self._copy:
            self._copy.request()
        if self._push and self._settings.hub.push != "end":
            if self._settings.hub.push == "all_checkpoints":
                self._hold_newest()
            self._push.request()

    def finish(self) -> bool:
        """Waits for each, and says whether all has arrived."""
        has_model = self._settings.hub.push != "end" or self._folder.weights.exists()
        senders = filter(None, (self._copy, self._push if has_model else None))
        return all([sender.finish() for sender in senders])  # noqa: C419

    def close(self) -> None:
        for sender in filter(None, (self._copy, self._push)):
            sender.close()

    def _restore(self) -> None:
        if not self._settings.fresh:
            path = str(self._folder.path.absolute())
            step = self._courier.ask("restoring.restore", url=self._url, path=path)
            if step is not None:
                log.info("Took step %s from the copy in %s.", f"{step:,}", self._url)
        elif self._courier.ask("restoring.exists", url=self._url):
            raise UsageError(
                f"fresh=true would overwrite the copy in {self._url}. Choose another name or "
                "checkpoint.copy_to, or leave fresh out to go on from the copy."
            )

    def _hold_newest(self) -> None:
        checkpoints = local_checkpoints(self._folder)
        try:
            hold(checkpoints[max(checkpoints)])
        except OSError as error:
            log.warning("Step %d may not reach the Hub: %s", max(checkpoints), error)
