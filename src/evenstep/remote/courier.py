"""The run's side of a process that talks to the network.

A client that hangs can only be stopped for certain by killing its process. Its threads and event
loops also stay out of the process that data workers are forked from.
"""

import json
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any

PATIENCE_SECONDS = 60.0
"""How long an errand may go without progress."""
_START_SECONDS = 60.0
"""Imports from a cluster's file system can be slow."""


class RemoteError(Exception):
    """The message is the cause."""


class NoLoginError(RemoteError):
    """Nothing was tried. The message says how to log in."""


class Courier:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def wake(self) -> None:
        if not self._process:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "evenstep.remote.errands", str(os.getpid())],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Out of the reach of Ctrl-C.
            )

    def ask(self, errand: str, **arguments: object) -> Any:
        """What the function `errand` of this package, such as `copying.upload`, returns."""
        try:
            reply = self._exchange(json.dumps([errand, arguments]).encode() + b"\n")
        except (OSError, ValueError, RemoteError) as error:
            self.close()
            raise RemoteError(str(error)) from None
        if "error" in reply:
            raise (NoLoginError if reply["lacks_login"] else RemoteError)(reply["error"])
        return reply["value"]

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:
                os.killpg(process.pid, signal.SIGKILL)

    def _exchange(self, order: bytes) -> dict[str, Any]:
        self.wake()
        process = self._process
        assert process and process.stdin and process.stdout
        process.stdin.write(order)
        replies = select.poll()
        replies.register(process.stdout, select.POLLIN)
        reply: dict[str, Any] = {"allow": _START_SECONDS}
        while "allow" in reply:
            seconds = PATIENCE_SECONDS + reply["allow"]
            if not replies.poll(min(seconds * 1000, 2**31 - 1)):
                raise RemoteError(f"no answer within {seconds:,.0f} s")
            if not (line := process.stdout.readline()):
                raise RemoteError("the process that holds the client has died")
            reply = json.loads(line)
        return reply
