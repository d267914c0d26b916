"""On file systems whose locks do not reach other machines, or that have none."""

import errno
import json
import os
import socket
import threading
import time

import pytest

from evenstep.runs import lock
from evenstep.runs.lock import Holder, Lock, LockedError, holder_of


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.2)
    return tmp_path / "lock"


def test_a_holder_on_another_machine_is_respected_while_its_heart_beats(path):
    path.write_text(json.dumps(["node7", 123]))
    stop = threading.Event()

    def beat():
        while not stop.wait(0.02):
            path.touch()

    heart = threading.Thread(target=beat)
    heart.start()
    try:
        assert holder_of(path) == Holder("node7", 123)
        with pytest.raises(LockedError, match="process 123 on node7"):
            Lock(path, "The run")
    finally:
        stop.set()
        heart.join()
    taken = Lock(path, "The run")
    assert holder_of(path) == Holder(socket.gethostname(), os.getpid())
    taken.release()
    assert holder_of(path) is None


def test_a_clock_that_is_ahead_cannot_keep_a_dead_lock(path):
    path.write_text(json.dumps(["node7", 123]))
    os.utime(path, (time.time() + 3600,) * 2)
    Lock(path, "The run").release()
    assert path.read_text() == ""


def test_the_holder_beats(path):
    taken = Lock(path, "The run")
    os.utime(path, (0, 0))
    deadline = time.monotonic() + 30
    while not path.stat().st_mtime and time.monotonic() < deadline:
        time.sleep(0.05)
    assert path.stat().st_mtime
    taken.release()


def test_without_system_locks_the_holders_process_decides(path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 60)
    monkeypatch.setattr(os, "lockf", unsupported)
    path.write_text(json.dumps([socket.gethostname(), os.getppid()]))
    with pytest.raises(LockedError):
        Lock(path, "The run")
    path.write_text(json.dumps([socket.gethostname(), 2**22 + 1]))
    Lock(path, "The run").release()
