"""Reads a result straight from a local rank's memory: one copy, into pages of the reader's own.

Shared memory would cost a second copy of each page that the reader writes to.
"""

from __future__ import annotations

import ctypes
import errno
import os
from typing import Any, NamedTuple

_libc = ctypes.CDLL(None, use_errno=True)
_Vector = ctypes.c_size_t * 2


class Place(NamedTuple):
    pid: int
    address: int

    @classmethod
    def of(cls, buffer: Any) -> Place:
        import numpy

        return cls(os.getpid(), numpy.frombuffer(buffer, "u1").ctypes.data)


def allocate(size: int) -> memoryview:
    import numpy

    return numpy.empty(size, "u1").data  # NumPy asks for huge pages.


def read(source: Place, offset: int, into: memoryview) -> None:
    """Raises OSError where the system does not allow it."""
    if not hasattr(_libc, "process_vm_readv"):
        raise OSError(errno.ENOSYS, "this system cannot read another process")
    here = _Vector(Place.of(into).address, len(into))
    there = _Vector(source.address + offset, len(into))
    one, flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    if _libc.process_vm_readv(source.pid, here, one, there, one, flags) != len(into):
        raise OSError(ctypes.get_errno(), "cannot read the rank's memory")
