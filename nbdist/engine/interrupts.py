"""KeyboardInterrupt is raised only inside users' code. Anywhere else it could lose a reply."""

from __future__ import annotations

import _thread
import contextlib
import itertools
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType

from nbdist.errors import is_library, is_plumbing
from nbdist.wire import sigint

_IMPORT_SECONDS = 10
_ASK_AGAIN_SECONDS = 0.05


class Interrupts:
    def __init__(self) -> None:
        self.pending = False  # Asked for, but the main thread has not come back to Python.
        self._allowed = self._is_ending = False
        self._running = 0
        self._interrupted = 0
        self._waits_until = 0.0  # For an import to end.

    def install(self) -> None:
        sigint.handle_with(self._on_signal)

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
        self._running, self._waits_until = stamp, 0.0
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
        if not self._allowed:
            return
        self.pending = False
        if _is_importing_a_library(sys._getframe(1)):
            self._waits_until = self._waits_until or time.monotonic() + _IMPORT_SECONDS
            if time.monotonic() < self._waits_until:
                _thread.start_new_thread(self._ask_again, (self._running,))  # It takes no lock.
                return
        raise KeyboardInterrupt

    def _ask_again(self, stamp: int) -> None:
        time.sleep(_ASK_AGAIN_SECONDS)
        if self._running == stamp:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def _is_importing_a_library(frame: FrameType) -> bool:
    """A package that is cut short, such as torch's compiler, can never be imported again."""
    files = (caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame))
    others = itertools.takewhile(lambda f: is_library(f) or is_plumbing(f), files)
    return "<frozen importlib._bootstrap>" in others
