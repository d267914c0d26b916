"""A worker process for the clients of stores, of the Hugging Face Hub and of W&B.

A client that hangs can only be stopped for certain by killing its process. Its threads and event
loops also stay out of the process that data workers are forked from.

Each message is a line of JSON. A request names a function and its arguments. The worker answers
with any number of `{"allow": seconds}` and `{"log": [level, text]}`, and then with
`{"value": ...}` or `{"error": cause}`.
"""

import json
import logging
import os
import re
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any, ParamSpec, TextIO, TypeVar, cast

from evenstep.errors import UsageError, without_credentials
from evenstep.processes import PAUSE_SIGNALS

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 60.0
"""How long a call may go without progress."""
_START_SECONDS = 60.0
"""Imports from a cluster's file system can be slow."""

P = ParamSpec("P")
T = TypeVar("T")


class WorkerError(Exception):
    """A call failed, timed out or lost its process. The message is the cause."""


class NoLoginError(WorkerError):
    """A call tried nothing, for lack of credentials. The message says how to log in."""


class WorkerProcess:
    """Runs module-level functions, whose arguments and results are JSON, in a child process.

    The child is a new interpreter, which imports only the function's module. It ends at most
    `grace_seconds` after this process.
    """

    def __init__(self, grace_seconds: float = 0.0) -> None:
        self._grace_seconds = grace_seconds
        self._process: subprocess.Popen[bytes] | None = None
        self._listener: threading.Thread | None = None

    def start(self) -> subprocess.Popen[bytes]:
        """Starts the child, unless it has been started."""
        if not self._process:
            program = f"import {__name__} as w; w.serve({os.getpid()}, {self._grace_seconds})"
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Out of the reach of Ctrl-C.
            )
        return self._process

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Returns the function's result. The next call replaces a child that hangs or dies."""
        try:
            process = self.start()
            _write(process, [function.__module__, function.__name__, args, kwargs, False])
            reply = _await_reply(process, has_timeout=True)
        except (OSError, ValueError, WorkerError) as error:
            self.close()
            raise WorkerError(str(error)) from None
        if "error" in reply:
            raise (NoLoginError if reply["lacks_login"] else WorkerError)(reply["error"])
        return cast(T, reply["value"])

    def submit(self, function: Callable[P, None], *args: P.args, **kwargs: P.kwargs) -> None:
        """Starts the function without waiting for it. The child exits when it returns."""
        process = self.start()

        def listen() -> None:
            with suppress(OSError, ValueError, WorkerError):  # `wait` tells of a failure.
                _await_reply(process, has_timeout=False)

        self._listener = threading.Thread(target=listen, daemon=True, name="worker-log")
        self._listener.start()
        self.send([function.__module__, function.__name__, args, kwargs, True])

    def send(self, message: object) -> None:
        """Sends a message that the submitted function can `receive`, if it is still running."""
        assert self._process
        with suppress(OSError):
            _write(self._process, message)

    def wait(self, seconds: float) -> bool:
        """Returns whether the submitted function succeeded, or raises `TimeoutExpired`."""
        assert self._process
        return self._process.wait(seconds) == 0

    def close(self) -> None:
        """Kills the child and whatever it has started."""
        process, self._process = self._process, None
        if not process:
            return
        with suppress(OSError), process:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
            if self._listener:
                self._listener.join(1)


def _write(process: subprocess.Popen[bytes], message: object) -> None:
    assert process.stdin
    line = json.dumps(message).encode() + b"\n"
    while line:  # A signal may cut a long write short.
        line = line[process.stdin.write(line) :]


def _await_reply(process: subprocess.Popen[bytes], has_timeout: bool) -> dict[str, Any]:
    """Returns a call's last message, and logs what the worker logs until then."""
    assert process.stdout
    replies = select.poll()
    replies.register(process.stdout, select.POLLIN)
    seconds = TIMEOUT_SECONDS + _START_SECONDS
    while True:
        if has_timeout and not replies.poll(min(seconds * 1000, 2**31 - 1)):
            raise WorkerError(f"no answer within {seconds:,.0f} s")
        if not (line := process.stdout.readline()):
            raise WorkerError("the process that holds the client has died")
        reply: dict[str, Any] = json.loads(line)
        if "allow" in reply:
            seconds = TIMEOUT_SECONDS + reply["allow"]
        elif "log" in reply:
            level, text = reply["log"]
            log.log(level, "%s", text)
        else:
            return reply


# In the worker process.

_SECRET_NAME = re.compile("TOKEN|SECRET|PASSWORD|KEY|CONNECTION_STRING")
_SHORTEST_SECRET = 8

_replies: TextIO | None = None


def keep_alive(seconds: float = 0) -> None:
    """Reports progress. `seconds` beyond the usual timeout may pass until the next report."""
    _reply(allow=seconds)


def receive() -> Any:
    """Waits for the parent's next message and returns it, or None if the parent has ended."""
    line = sys.stdin.readline()
    return json.loads(line) if line else None


def serve(parent: int, grace_seconds: float) -> None:
    """Answers the parent's requests. This is the worker's main function."""
    global _replies
    for number in PAUSE_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(parent, grace_seconds), daemon=True).start()
    _replies = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # What a client prints is no reply.
    logging.getLogger("evenstep").addHandler(_ParentHandler())
    logging.getLogger("evenstep").setLevel(logging.INFO)
    while request := receive():
        module, name, args, kwargs, is_last = request
        try:
            _reply(value=getattr(import_module(module), name)(*args, **kwargs))
        except Exception as error:
            _reply(error=_cause(error), lacks_login=isinstance(error, NoLoginError))
            if is_last:
                sys.exit(1)
        if is_last:
            return


class _ParentHandler(logging.Handler):
    """Passes log messages to the parent, which has the console and log.txt."""

    def emit(self, record: logging.LogRecord) -> None:
        _reply(log=[record.levelno, record.getMessage()])


def _reply(**message: object) -> None:
    if _replies:
        with suppress(OSError):  # The parent has ended.
            print(json.dumps(message), file=_replies, flush=True)


def _cause(error: Exception) -> str:
    """Returns an error as one line without secrets, since a client may quote its request."""
    is_own = isinstance(error, UsageError | NoLoginError)
    text = str(error) if is_own else f"{type(error).__name__}: {error}"
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value.strip()) >= _SHORTEST_SECRET:
            text = text.replace(value.strip(), "***")
    return without_credentials(" ".join(text.split()))[:500].rstrip(".")


def _end_with(parent: int, grace_seconds: float) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    time.sleep(grace_seconds)
    os.killpg(0, signal.SIGKILL)
