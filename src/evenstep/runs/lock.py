"""One writer for each run folder."""

import errno
import fcntl
import logging
import os
import socket
import time
from pathlib import Path

from evenstep.errors import UsageError

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 1.0
"""Long enough for the ranks of a killed run to notice that their parent is gone."""


class RunLock:
    """A POSIX record lock.

    It works over NFS, ends with its process however that dies, and is not inherited by data
    workers, which can outlive a killed run by seconds.
    """

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self._try_lock():
            if time.monotonic() > deadline:
                holder = os.pread(self._descriptor, 500, 0).decode(errors="replace").strip()
                self.release()
                raise UsageError(
                    f"{path.parent} is already running ({holder or 'another process'}). "
                    "Wait for it, or add fresh=true to run a second copy."
                )
            time.sleep(0.05)
        holder = f"process {os.getpid()} on {socket.gethostname()}, since {time.ctime()}\n"
        os.ftruncate(self._descriptor, 0)
        os.pwrite(self._descriptor, holder.encode(), 0)

    def release(self) -> None:
        os.close(self._descriptor)

    def _try_lock(self) -> bool:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            log.warning(
                "This file system has no locks (%s). Take care not to start this run twice.",
                error.strerror,
            )
        return True
