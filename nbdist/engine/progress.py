"""Tells a main thread that computes from one that waits, where their stacks look the same.

A rank that has posted `irecv` and now runs a model is deep in torch with a message unmatched, just
as one that waits in DDP's backward pass is.
"""

from __future__ import annotations

import ctypes
import threading
import time
from dataclasses import replace

from nbdist.wire.traffic import Snapshot

_WAKING_SECONDS = 0.002  # Of CPU time. A signal costs a waiting thread less than this.
_STARVED_SECONDS = 1.0  # On a busy machine, a thread that computes may get no CPU for a while.
_libc = ctypes.CDLL(None)


class Progress:
    """Belongs to the side thread."""

    def __init__(self, *, waits_spin: bool) -> None:
        main = threading.main_thread().ident or 0
        has_clock = hasattr(time, "pthread_getcpuclockid") and not waits_spin
        self._clock = time.pthread_getcpuclockid(main) if has_clock else None
        self._cpu_seconds = 0.0
        self._place: object = None
        self._computed_at = -_STARVED_SECONDS
        self._marker = ctypes.create_string_buffer(128)
        self._moves = 0

    def correct(self, snapshot: Snapshot) -> Snapshot:
        """A loop is given a new position each time, and one long computation is no wait."""
        moves = self._count_moves()
        computes = self._computes((snapshot.position, snapshot.traffic))
        if snapshot.blocked_in != "":
            return snapshot
        code, instruction = snapshot.position
        position = hash((code, moves)), instruction
        return replace(snapshot, position=position, blocked_in=None if computes else "")

    def _count_moves(self) -> int:
        """How many looks have found that the main thread ran Python since the one before.

        Python runs a pending call there between two instructions. This one clears the marker, and
        is written in C, so that no debugger, profiler or compiler sees it.
        """
        if not self._marker.value:
            self._moves += 1
            self._marker.value = b"set"
            if ctypes.pythonapi.Py_AddPendingCall(_libc.sigemptyset, self._marker) != 0:
                self._marker.value = b""
        return self._moves

    def _computes(self, place: object) -> bool:
        if self._clock is None:
            return False
        before, self._cpu_seconds = self._cpu_seconds, time.clock_gettime(self._clock)
        if place != self._place:
            self._place, self._computed_at = place, -_STARVED_SECONDS
        elif self._cpu_seconds - before > _WAKING_SECONDS:
            self._computed_at = time.monotonic()
        return time.monotonic() - self._computed_at < _STARVED_SECONDS
