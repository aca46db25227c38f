"""Keeps a host's ranks from aborting NCCL before all of them have copied their weights.

An aborted kernel tells its neighbours over NVLink or PCIe that their data is ready, so one rank's
abort lets the others run on garbage. Between hosts a proxy thread carries the data, and an abort
ends it. These are POSIX locks, which a death releases and a forked loader does not inherit.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import time

_UNTOLD, _COPYING = 0, 1  # A byte of the file for each.
_PATIENCE_SECONDS = {_UNTOLD: 2.0, _COPYING: 120.0}


class Gate:
    def __init__(self, path: str) -> None:
        self._path = path
        self._file: int | None = None

    def enter(self) -> None:
        """This rank may have work on the GPU from now on."""
        if self._file is None:
            with contextlib.suppress(OSError):  # A lack of descriptors must not fail the call.
                os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
                self._file = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
            self._lock(fcntl.LOCK_SH, _UNTOLD)

    def start_copying(self) -> None:
        self._lock(fcntl.LOCK_SH, _COPYING)
        self._lock(fcntl.LOCK_UN, _UNTOLD)

    def wait_for_all(self) -> None:
        """A silent rank holds the others up only for a while."""
        self._lock(fcntl.LOCK_UN, _COPYING)
        for byte, seconds in _PATIENCE_SECONDS.items():
            deadline = time.monotonic() + seconds
            while not self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB, byte):
                if time.monotonic() > deadline:
                    break
                time.sleep(0.005)
            self._lock(fcntl.LOCK_UN, byte)

    def leave(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            os.close(file)

    def _lock(self, how: int, byte: int) -> bool:
        """False if another rank is in the way."""
        try:
            if self._file is not None:
                fcntl.lockf(self._file, how, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        except OSError:  # The file system has no locks.
            pass
        return True
