"""What a run is called in places that many runs share."""

import re

from evenstep.config.settings import Settings
from evenstep.runs.folder import RunFolder


def shared_name(settings: Settings, folder: RunFolder, run_id: str) -> str:
    """`<name>/<run id>` on every machine, with the ending that tells sibling folders apart."""
    own = folder.path.name
    if not own.startswith(run_id):
        number = re.search(r"-[0-9]+$", own)
        own = run_id + (number[0] if number else "")
    return f"{settings.name}/{own}"
