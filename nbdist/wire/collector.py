"""Pauses of the garbage collector, which threads may overlap."""

from __future__ import annotations

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

_lock = threading.RLock()
_pauses: set[object] = set()  # Empty while it is the user who has turned the collector off.


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    pause = object()
    try:
        with _lock:
            if _pauses or gc.isenabled():
                _pauses.add(pause)
                gc.disable()
        yield
    finally:
        with _lock:
            if _pauses == {pause}:
                gc.enable()
            _pauses.discard(pause)


def _end_pauses() -> None:
    """A forked child lacks the threads that would."""
    global _lock
    _lock = threading.RLock()
    if _pauses:
        _pauses.clear()
        gc.enable()


os.register_at_fork(after_in_child=_end_pauses)
