"""A lock that works on a shared file system, and that a dead process cannot keep.

It is a POSIX record lock, which ends with its process and is not inherited by data workers. Some
mounts keep such locks to one machine, or have none. So the holder also writes its name into the
file and touches it as a heartbeat, which other machines can see.
"""

import errno
import json
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from evenstep.errors import UsageError

HEARTBEAT_SECONDS = 10.0
_MISSED_BEATS = 4
_PATIENCE_SECONDS = 1.0
"""Long enough for the ranks of a killed run to notice that their parent is gone."""

_held: dict[Path, int] = {}
"""With the holder's process id. A holder that opened and closed its lock file would lose it."""


class Holder(NamedTuple):
    host: str
    pid: int

    @property
    def is_here(self) -> bool:
        return self.host == socket.gethostname()


class LockedError(UsageError):
    pass


class Lock:
    def __init__(self, path: Path, what: str) -> None:
        """`what` names the thing that is running, for the error if it already is."""
        self._path = path.resolve()
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        if not self._acquire():
            holder = _read_holder(self._descriptor)
            os.close(self._descriptor)
            who = f"process {holder.pid} on {holder.host}" if holder else "another process"
            raise LockedError(f"{what} is already running, as {who}. Wait for it, or cancel it.")
        _held[self._path] = os.getpid()
        os.ftruncate(self._descriptor, 0)
        os.pwrite(self._descriptor, json.dumps([socket.gethostname(), os.getpid()]).encode(), 0)
        with suppress(OSError):
            os.fsync(self._descriptor)
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True, name="heartbeat")
        self._heart.start()

    def release(self) -> None:
        self._released.set()
        self._heart.join()
        with suppress(OSError):
            os.ftruncate(self._descriptor, 0)
        os.close(self._descriptor)
        del _held[self._path]

    def _acquire(self) -> bool:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (is_free := _ask_system(self._descriptor, os.F_TLOCK)) is False:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        # A heartbeat from another machine is waited out: either it beats again, or it is dead.
        last_beat = os.fstat(self._descriptor).st_mtime
        deadline = time.monotonic() + HEARTBEAT_SECONDS * _MISSED_BEATS
        while holder := _unlocked_holder(self._descriptor, has_locks=is_free is not None):
            if holder.is_here or os.fstat(self._descriptor).st_mtime != last_beat:
                return False
            if time.monotonic() > deadline:
                break
            time.sleep(HEARTBEAT_SECONDS / 20)
        return True

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(self._descriptor)


def holder_of(path: Path) -> Holder | None:
    """Who holds the lock at `path`, if anyone. This writes nothing and never waits."""
    if _held and _held.get(path.resolve()) == os.getpid():
        return Holder(socket.gethostname(), os.getpid())
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return None
    try:
        if (is_free := _ask_system(descriptor, os.F_TEST)) is False:
            return _read_holder(descriptor) or Holder("an unknown host", 0)
        return _unlocked_holder(descriptor, has_locks=is_free is not None)
    finally:
        os.close(descriptor)


def _ask_system(descriptor: int, command: int) -> bool | None:
    """Whether the lock was free, or None if the file system has no locks."""
    try:
        os.lockf(descriptor, command, 0)
    except OSError as error:
        return False if error.errno in (errno.EACCES, errno.EAGAIN) else None
    return True


def _unlocked_holder(descriptor: int, has_locks: bool) -> Holder | None:
    """A holder that seems alive although the system shows no lock."""
    holder = _read_holder(descriptor)
    silence = time.time() - os.fstat(descriptor).st_mtime
    if not holder or silence > HEARTBEAT_SECONDS * _MISSED_BEATS:
        return None
    if holder.is_here:
        return holder if not has_locks and _is_alive(holder.pid) else None
    return holder


def _read_holder(descriptor: int) -> Holder | None:
    try:
        host, pid = json.loads(os.pread(descriptor, 1000, 0))
        return Holder(str(host), int(pid))
    except (OSError, ValueError, TypeError):
        return None


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return error.errno == errno.EPERM
    return True
