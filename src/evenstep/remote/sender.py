"""Repeats one errand beside training. Requests that come while it is under way become one."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from evenstep.remote.courier import Courier, NoLoginError, RemoteError

log = logging.getLogger(__name__)


class Sender:
    def __init__(self, what: str, courier: Courier, send: Callable[[], object]) -> None:
        """`what` begins a sentence, as in "The copy to s3://bucket"."""
        self._what, self._courier, self._send = what, courier, send
        self._changed = threading.Condition()
        self._is_wanted = self._is_busy = self._is_closed = self._has_asked_for_login = False
        self._failure: str | None = None

    def request(self) -> None:
        with self._changed:
            self._is_wanted = True
            if not self._is_busy:
                self._is_busy = True
                # Not in the thread, where a data worker's fork could catch it half started.
                with suppress(OSError):
                    self._courier.wake()
                threading.Thread(target=self._work, daemon=True, name="sender").start()

    def finish(self) -> str | None:
        """Sends the run as it is now. Returns why that failed, if it did."""
        with self._changed:
            self._is_wanted = False
            self._changed.wait_for(lambda: not self._is_busy)
        try:
            self._send()
        except NoLoginError as error:
            self._ask_for_login(error)
            return str(error)
        except RemoteError as error:
            log.warning(
                "%s is incomplete: %s. The run's folder is whole, and the same command or "
                "`evenstep sync` sends the rest.",
                self._what,
                error,
            )
            return str(error)
        log.info("%s is up to date.", self._what)
        return None

    def close(self) -> None:
        with self._changed:
            self._is_wanted, self._is_closed = False, True
        self._courier.close()

    def _work(self) -> None:
        while self._take_request():
            try:
                self._send()
            except NoLoginError as error:
                self._ask_for_login(error)
            except Exception as error:
                if not self._failure and not self._is_closed:
                    log.warning("%s failed: %s. The next save tries again.", self._what, error)
                self._failure = str(error)
            else:
                if self._failure:
                    log.info("%s works again.", self._what)
                self._failure = None

    def _ask_for_login(self, error: NoLoginError) -> None:
        """Once, although each save looks again: a login may come while the run trains."""
        if not self._has_asked_for_login:
            self._has_asked_for_login = True
            log.warning(
                "%s is left out: %s, and `evenstep sync` sends it. Training is not affected.",
                self._what,
                error,
            )

    def _take_request(self) -> bool:
        with self._changed:
            self._is_busy, self._is_wanted = self._is_wanted, False
            self._changed.notify_all()
            return self._is_busy
