"""Maps memfds, in huge pages where Linux has them: those are faster to get, to map and to fill."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import weakref
from collections.abc import Sequence

HUGE_BYTES = 2 << 20
_STEP_BYTES = 16 * HUGE_BYTES  # A stop waits for one.
_PROT_NONE = 0
_MAP_FIXED = 0x10
_MADV_POPULATE_READ = 22
_MADV_COLLAPSE = 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

Extent = tuple[int, int, int]  # A descriptor, an offset and a size.


def last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def map_files(extents: Sequence[Extent], flags: int) -> memoryview:
    """A writable view of the extents, end to end, with the first in line with its huge pages.

    Python's own mmap cannot place them so, and would hold a descriptor for each live result.
    """
    size = sum(length for _, _, length in extents)
    address = _reserve(size, extents[0][1])
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    for fd, offset, length in extents:
        _mmap(address, length, mmap.PROT_READ | mmap.PROT_WRITE, flags | _MAP_FIXED, fd, offset)
        address += length
    return memoryview(memory).cast("B")


def _reserve(size: int, offset: int) -> int:
    size += -size % mmap.PAGESIZE
    base = _mmap(None, size + HUGE_BYTES, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    slack = (offset - base) % HUGE_BYTES
    _libc.munmap(base, slack)
    _libc.munmap(base + slack + size, HUGE_BYTES - slack)
    return base + slack


def _mmap(*arguments: int | None) -> int:
    address: int = _libc.mmap(*arguments)
    if address == ctypes.c_void_p(-1).value:
        raise last_error()
    return address


def advise(memory: memoryview, advice: int) -> int:
    """Gives the error's number, or 0."""
    address = ctypes.addressof(ctypes.c_ubyte.from_buffer(memory))
    return _libc.madvise(address, len(memory), advice) and ctypes.get_errno()


def make_huge(shared: memoryview, start: float = 0) -> None:
    """Only a request, which Linux knows since 6.1. It leaves the contents as they are.

    Processes that all ask for one file share the work if each has another `start`, from 0 to 1.
    """
    whole = shared[: len(shared) - len(shared) % HUGE_BYTES]
    steps = [whole[at : at + _STEP_BYTES] for at in range(0, len(whole), _STEP_BYTES)]
    first = int(start * len(steps))
    for step in steps[first:] + steps[:first]:
        for at in range(0, len(step), HUGE_BYTES):  # Each needs a small page to grow from.
            if advise(step[at : at + 1], _MADV_POPULATE_READ):
                return
        if advise(step, _MADV_COLLAPSE) == errno.ENOMEM:
            return
