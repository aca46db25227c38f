"""KeyboardInterrupt is raised only inside users' code. Anywhere else it could lose a reply."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator


class Interrupts:
    def __init__(self) -> None:
        self.pending = False  # Asked for, but the main thread has not come back to Python.
        self._allowed = self._is_ending = False
        self._running = 0
        self._interrupted = 0

    def install(self) -> None:
        signal.signal(signal.SIGINT, self._on_signal)

    def request(self, stamp: int) -> None:
        """From the side thread. The call may not have started yet, or may be over."""
        self._interrupted = stamp
        if self._running == stamp:
            self.pending = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def is_requested(self, stamp: int) -> bool:
        return self._interrupted == stamp or self._is_ending

    def request_for_good(self) -> None:
        """The rank is ending, so a call that starts from now on is interrupted too."""
        self._is_ending = True
        if stamp := self._running:
            self.request(stamp)

    def begin(self, stamp: int) -> None:
        self.install()  # Libraries such as Lightning leave their own handler behind.
        self._running = stamp
        self._allowed = True
        if self.is_requested(stamp):
            raise KeyboardInterrupt

    def end(self) -> None:
        self._allowed = self.pending = False
        self._running = 0

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        if not self._allowed or threading.current_thread() is not threading.main_thread():
            yield
            return
        self._allowed = False
        try:
            yield
        finally:
            self._allowed = True
        if self.pending:
            self._on_signal()

    def _on_signal(self, *_: object) -> None:
        if self._allowed:
            self.pending = False
            raise KeyboardInterrupt
