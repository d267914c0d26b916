"""Whether a run's remote copy and its push to the Hub have arrived.

An upload is noted as due before the run trains, and as done only once the last one has arrived.
So a run that is killed at any moment in between shows that its upload is incomplete.
"""

import json
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from evenstep.config.settings import Settings
from evenstep.runs.files import read_json, write_text
from evenstep.runs.folder import RunFolder, shared_name
from evenstep.runs.lock import holder_of

Kind = Literal["copy", "hub"]

CUT_SHORT = "it was cut short"


class Upload(NamedTuple):
    """A place that a run is sent to."""

    kind: Kind
    to: dict[str, Any]
    """The copy's `url`, or the `hub` settings."""

    @property
    def title(self) -> str:
        """Names the upload at the start of a sentence."""
        if self.kind == "copy":
            return f"The copy in {self.to['url']}"
        return f"The push to hub.repo={self.to['repo']}"

    def has_content(self, folder: RunFolder) -> bool:
        return self.kind == "copy" or self.to["push"] != "end" or folder.weights.exists()


def uploads_of(settings: Settings, folder: RunFolder, run_id: str) -> list[Upload]:
    """Returns the uploads that the settings ask for."""
    uploads = []
    if place := settings.checkpoint.copy_to:
        uploads.append(Upload("copy", {"url": f"{place}/{shared_name(settings, folder, run_id)}"}))
    if settings.hub.repo:
        uploads.append(Upload("hub", settings.hub.model_dump()))
    return uploads


def noted(folder: RunFolder) -> list[tuple[Upload, str | None]]:
    """Returns each upload that the run was last given, and why it is incomplete, if it is."""
    entries: Any = read_json(folder.uploads)
    try:
        return [(Upload(kind, entry["to"]), entry["problem"]) for kind, entry in entries.items()]
    except (KeyError, TypeError):
        return []


def has_arrived(folder: RunFolder, upload: Upload) -> bool:
    return (upload, None) in noted(folder)


def note(folder: RunFolder, upload: Upload, problem: str | None) -> None:
    """Records why an upload is incomplete, or with None that it has arrived."""
    entries = read_json(folder.uploads) | {upload.kind: {"to": upload.to, "problem": problem}}
    with suppress(OSError):  # On a full disk, the upload is all the more needed.
        write_text(folder.uploads, json.dumps(entries))


def forget(folder: RunFolder) -> None:
    folder.uploads.unlink(missing_ok=True)


def unsent(folder: RunFolder, settings: Settings | None = None) -> str | None:
    """Says which uploads are incomplete and why: all, or those that `settings` ask for."""
    asked = {"copy": settings.checkpoint.copy_to, "hub": settings.hub.repo} if settings else None
    sentences = [
        f"{upload.title} is incomplete: {problem}."
        for upload, problem in noted(folder)
        if problem and upload.has_content(folder) and (not asked or asked[upload.kind])
    ]
    return " ".join([*sentences, "`evenstep sync` sends the rest."]) if sentences else None


def has_failed(folder: RunFolder, settings: Settings) -> bool:
    """Whether an attempt has ended without an upload. False while it is still sending."""
    return not holder_of(folder.lock) and bool(unsent(folder, settings))
