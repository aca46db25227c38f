"""Ends a rank as a script ends: its threads finish, handlers run and files are closed.

The interpreter cannot do it, since the rank is a fork in the middle of its keeper's code. Any step
here may hang, and the keeper kills a rank that takes too long, so files are flushed first.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import ctypes
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from nbdist.engine import threads
from nbdist.engine.groups import heap
from nbdist.engine.interrupts import Interrupts

_INTERRUPT_SECONDS = 0.5  # Code that is still running then is taken to wait in a collective.
_THREADS_SECONDS = 1.0  # A thread may never end, so handlers wait no longer for it.


class Ending:
    def __init__(
        self, namespace: dict[str, Any], interrupts: Interrupts, abort_groups: Callable[[], None]
    ) -> None:
        self._namespace = namespace
        self._interrupts = interrupts
        self._abort_groups = abort_groups
        self._main_loop = asyncio.get_running_loop()
        self._main_is_free = threading.Event()

    def hear(self, lifeline: int) -> None:
        """On the side thread. The keeper writes to ask for the end, and its death closes this."""
        if not os.read(lifeline, 1):
            os.killpg(0, signal.SIGKILL)
        self._interrupts.request_for_good()
        self._main_loop.call_soon_threadsafe(self._end)
        threading.Thread(target=self._free_main_thread, daemon=True).start()

    def _free_main_thread(self) -> None:
        if not self._main_is_free.wait(_INTERRUPT_SECONDS):
            self._abort_groups()
            _on_each_file("flush")  # It may be stuck for good.

    def _end(self) -> NoReturn:
        self._main_is_free.set()
        asyncio._set_running_loop(None)  # A handler may run a loop of its own.
        try:
            _on_each_file("flush")
            waiting = threading.Thread(target=threads.finish, daemon=True)
            waiting.start()
            waiting.join(_THREADS_SECONDS)
            atexit._run_exitfuncs()
            _on_each_file("flush")
            waiting.join()
            sys.last_value = sys.last_traceback = None
            self._namespace.clear()  # Archives and databases write their ends as they are dropped.
            gc.collect()
            _on_each_file("close")
            ctypes.CDLL(None).fflush(None)
        finally:
            os._exit(0)


def _on_each_file(action: str) -> None:
    """Outermost first, as a text file writes into a gzip file, and that into a buffer."""
    layers = (io.TextIOBase, io.IOBase, (io.BufferedWriter, io.BufferedRandom), io.RawIOBase)

    def depth(file: Any) -> int:
        return next(place for place in (0, 3, 2, 1) if isinstance(file, layers[place]))

    for file in sorted(heap.instances(io.IOBase), key=depth):
        with contextlib.suppress(Exception):
            if file.writable():  # A reader's lock may be held by a thread that waits for input.
                getattr(file, action)()
