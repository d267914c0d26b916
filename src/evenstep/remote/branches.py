"""Keeps the jobs of a sweep from pushing over each other's models on the Hub."""

from evenstep.config.sections import Hub
from evenstep.errors import UsageError
from evenstep.runs.folder import RunFolder


class Branches:
    """The branches that a sweep's jobs push to."""

    def __init__(self) -> None:
        self._users: dict[tuple[str, str], RunFolder] = {}

    def reserve(self, hub: Hub, folder: RunFolder) -> None:
        """Refuses a job whose branch is another's, unless both jobs have begun already."""
        if not hub.repo:
            return
        branch = hub.revision or "main"
        first = self._users.setdefault((hub.repo, branch), folder)
        if first != folder and not (first.result.exists() and folder.result.exists()):
            raise UsageError(
                f"hub.repo={hub.repo}: several jobs would push to its branch {branch}, each over "
                "the model of the one before. Give each its own by the settings that are swept, "
                "as in 'hub.revision=seed-${seed}', or push the best one afterwards by running "
                "its command with hub.repo."
            )
