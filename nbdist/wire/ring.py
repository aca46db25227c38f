"""Keeps used memory for the next package, since fresh pages cost more than the copy.

A reader takes a shared lock on the file that it opens, and Linux keeps that lock for as long as
anything maps the file, in the reader or in a fork of it. So a file that can be locked is unused.
"""

from __future__ import annotations

import _thread
import contextlib
import fcntl
import functools
import mmap
import os
import time
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from nbdist.devices.cgroups import free_host_bytes
from nbdist.wire import pages
from nbdist.wire.remote_memory import allocate

T = TypeVar("T", "File", "Scratch")
IDLE_SECONDS = 2.0
MAX_BYTES = 1 << 30
_MAX_FILES = 64
_SHARE_OF_MEMORY = 8


@dataclass(eq=False)
class File:
    """A memfd whose pages have all been written once."""

    fd: int
    size: int
    pid: int
    memory: memoryview | None = None  # Once it is reused: a copy into it beats a write twofold.
    idle_since: float = 0.0

    def close(self) -> None:
        self.memory = None
        os.close(self.fd)


@dataclass(eq=False)
class Scratch:
    """Memory that no other process maps."""

    memory: memoryview
    size: int
    pid: int
    idle_since: float = 0.0

    def close(self) -> None:
        del self.memory


# A finalizer may call `give_back` at any point of any thread, so nothing here waits for a lock.
# Whoever removes a file from this queue owns it.
_idle: deque[File | Scratch] = deque()
_sweeping = _thread.allocate_lock()


def hold(fd: int) -> None:
    """A reader's claim on the file that it has opened."""
    fcntl.flock(fd, fcntl.LOCK_SH)


def take(size: int) -> File | None:
    """An unused file with room for `size` bytes."""
    for file in _fitting(File, size):
        with contextlib.suppress(OSError):  # It is in use, or we are out of descriptors.
            fcntl.flock(file.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(file.fd, fcntl.LOCK_UN)
            file.memory = file.memory or _map(file)
            return file
        _idle.append(file)
    return None


def borrow(size: int) -> memoryview:
    """Private memory, as for a tensor on its way out of a GPU. It returns once nothing views it."""
    import numpy

    scratch = next(_fitting(Scratch, size), None) or Scratch(allocate(size), size, os.getpid())
    part = numpy.frombuffer(scratch.memory, "u1", size)
    weakref.finalize(part, give_back, scratch).atexit = False
    return part.data


def _fitting(kind: type[T], size: int) -> Iterator[T]:
    """Takes them out one by one. Each has room, and no more than as much again."""
    for kept in sorted(_idle.copy(), key=lambda kept: kept.size):
        if isinstance(kept, kind) and size <= kept.size <= 2 * size and _remove(kept):
            yield kept


def give_back(file: File | Scratch) -> None:
    files = _idle.copy()
    has_room = len(files) < _MAX_FILES and file.size + sum(f.size for f in files) <= _limit()
    is_kept = has_room and file.pid == os.getpid()
    file.idle_since = time.monotonic()
    if is_kept:
        _idle.append(file)
    # The last to close a memfd waits while its pages are freed, so a thread does it.
    with contextlib.suppress(RuntimeError):  # No thread can start while Python exits.
        if not is_kept and isinstance(file, File):
            _thread.start_new_thread(file.close, ())
        elif is_kept and _sweeping.acquire(blocking=False):
            _thread.start_new_thread(_sweep, ())


def _map(file: File) -> memoryview:
    flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
    return pages.map_files([(file.fd, 0, file.size)], flags)


def _limit() -> int:
    try:
        return _share_of_memory()
    except OSError:  # We are out of descriptors, and a result must still get out.
        return 0


@functools.cache
def _share_of_memory() -> int:
    return min(MAX_BYTES, free_host_bytes() // _SHARE_OF_MEMORY)


def _remove(file: File | Scratch) -> bool:
    try:
        _idle.remove(file)
    except (ValueError, IndexError):  # Another thread was quicker.
        return False
    return True


def _sweep() -> None:
    while True:
        time.sleep(IDLE_SECONDS / 4)
        for file in _idle.copy():
            if time.monotonic() - file.idle_since > IDLE_SECONDS and _remove(file):
                file.close()
        if not _idle:
            _sweeping.release()
            if not _idle or not _sweeping.acquire(blocking=False):
                return


def _leave_to_the_parent() -> None:
    global _sweeping
    _sweeping = _thread.allocate_lock()
    while _idle:
        _idle.pop().close()


os.register_at_fork(after_in_child=_leave_to_the_parent)
