"""After a time-out, which ranks are at fault: those that never notice it.

The ranks cannot ask each other any more, so each one that notices leaves a file in a shared folder.
"""

import time
from contextlib import suppress
from pathlib import Path

_PATIENCE_SECONDS = 5.0
_LEAST_SECONDS = 1.0
"""The last rank may have begun to wait just after this one."""


class RollCall:
    def __init__(self, place: Path, rank: int, ranks: int) -> None:
        self._folder = place / ".roll-call.partial"  # The next start removes what is named so.
        self._rank, self._ranks = rank, ranks

    def answer(self) -> None:
        with suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            (self._folder / str(self._rank)).touch()

    def absent(self) -> list[int]:
        """Empty if all have answered, or if the folder cannot be written."""
        started = time.monotonic()
        while True:
            present = {file.name for file in self._folder.glob("*")}
            absent = [rank for rank in range(self._ranks) if str(rank) not in present]
            if not absent or self._rank in absent:
                return []
            patience = _LEAST_SECONDS if len(absent) == 1 else _PATIENCE_SECONDS
            if time.monotonic() - started > patience:
                return absent
            time.sleep(0.05)
