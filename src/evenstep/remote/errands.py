"""The process that holds the clients.

Each line of standard input names a function and its arguments. The replies are any number of
`{"allow": seconds}` as signs of life, and then `{"value": ...}` or `{"error": cause}`.
"""

import json
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from importlib import import_module
from typing import TextIO

from evenstep.errors import UsageError, without_credentials
from evenstep.processes import PAUSE_SIGNALS
from evenstep.remote.courier import NoLoginError

Alive = Callable[[float], None]
"""Reports progress, with the seconds beyond the usual that may pass until the next report."""

_SECRET_NAME = re.compile("TOKEN|SECRET|PASSWORD|KEY|CONNECTION_STRING")
_SHORTEST_SECRET = 8


def serve(orders: TextIO, replies: TextIO) -> None:
    def reply(**message: object) -> None:
        print(json.dumps(message), file=replies, flush=True)

    for line in orders:
        errand, arguments = json.loads(line)
        module, _, name = errand.partition(".")
        try:
            function = getattr(import_module(f"evenstep.remote.{module}"), name)
            reply(value=function(lambda seconds: reply(allow=seconds), **arguments))
        except Exception as error:
            reply(error=_cause(error), lacks_login=isinstance(error, NoLoginError))


def _cause(error: Exception) -> str:
    is_own = isinstance(error, UsageError | NoLoginError)
    text = str(error) if is_own else f"{type(error).__name__}: {error}"
    # A client may quote its request.
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value.strip()) >= _SHORTEST_SECRET:
            text = text.replace(value.strip(), "***")
    return without_credentials(" ".join(text.split()))[:500].rstrip(".")


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    for number in PAUSE_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(int(sys.argv[1]),), daemon=True).start()
    own_output = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # What a client prints is no reply.
    serve(sys.stdin, own_output)
