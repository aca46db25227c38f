"""KeyboardInterrupt is raised only inside users' code. Anywhere else it could lose a reply.

It also waits a little for code that must not be cut. A signal that comes while a collective waits
is handled in the next function that Python enters, which is often the `__exit__` of `no_grad`.
"""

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

from nbdist.engine.failures import follows_a_peers_error
from nbdist.errors import is_library, is_plumbing
from nbdist.wire import sigint

_IMPORT_SECONDS = 10
_TIDYING_SECONDS = 1
_ASK_AGAIN_SECONDS = 0.05
_TIDYING = ("__enter__", "enter_context", "__exit__", "__del__")


class Interrupts:
    def __init__(self) -> None:
        self.pending = False  # Asked for, but the main thread has not come back to Python.
        self._allowed = self._is_ending = False
        self._running = 0
        self._interrupted = 0
        self._waits_until = 0.0  # For an import or some tidying to end.
        self._report_unraisable = sys.unraisablehook

    def install(self) -> None:
        sigint.handle_with(self._on_signal)
        if sys.unraisablehook is self._report_unraisable:
            sys.unraisablehook = self._on_unraisable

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
        self._stop_waiting()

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
        frame = sys._getframe(1)
        if _is_importing_a_library(frame) and self._waits(_IMPORT_SECONDS):
            self.pending = False
            return
        self._prepare_to_stop()
        if not (_is_tidying(frame) and self._stops_afterwards()):
            self._stop()

    def _stops_afterwards(self) -> bool:
        if (has_time := self._waits(_TIDYING_SECONDS)) and sys.getprofile() is None:
            sys.setprofile(self._on_event)  # No step may come between now and the next signal.
        return has_time

    def _on_unraisable(self, ignored: sys.UnraisableHookArgs) -> None:
        """Python drops an error in a callback of the collector or of a weak reference."""
        is_main = threading.current_thread() is threading.main_thread()
        is_stop = ignored.exc_type is KeyboardInterrupt and self.is_requested(self._running)
        if is_main and is_stop and self._allowed:
            self.pending = self._stops_afterwards()
        else:
            self._report_unraisable(ignored)

    def _on_event(self, frame: FrameType, event: str, function: object) -> None:
        is_native_exit = event == "c_call" and getattr(function, "__name__", "") in _TIDYING
        is_ours = is_plumbing(frame.f_code.co_filename)  # Such as the handler, as it returns.
        if self._allowed and not (is_ours or is_native_exit or _is_tidying(frame)):
            self._prepare_to_stop()  # An abort may have freed the tidying since the signal.
            self._stop()

    def _prepare_to_stop(self) -> None:
        """Before the code that a stop sets off."""

    def _stop(self) -> None:
        self.pending = False
        self._stop_waiting()
        raise KeyboardInterrupt

    def _waits(self, seconds: float) -> bool:
        """Whether there is time left. If so, the signal comes again."""
        self._waits_until = self._waits_until or time.monotonic() + seconds
        if has_time := time.monotonic() < self._waits_until:
            _thread.start_new_thread(self._ask_again, (self._running,))  # It takes no lock.
        return has_time

    def _stop_waiting(self) -> None:
        self._waits_until = 0.0
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)

    def _ask_again(self, stamp: int) -> None:
        time.sleep(_ASK_AGAIN_SECONDS)
        if self._running == stamp and self._waits_until:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def _is_tidying(frame: FrameType) -> bool:
    if any(caller.f_code.co_name in _TIDYING for caller, _ in traceback.walk_stack(frame)):
        return True
    return follows_a_peers_error(sys.exc_info()[1])


def _is_importing_a_library(frame: FrameType) -> bool:
    """A package that is cut short, such as torch's compiler, can never be imported again."""
    files = (caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame))
    others = itertools.takewhile(lambda f: is_library(f) or is_plumbing(f), files)
    return "<frozen importlib._bootstrap>" in others
