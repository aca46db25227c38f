"""Which item of a map this rank is running: for its metrics, and for its keeper if it dies."""

from __future__ import annotations

import contextlib
import itertools
import mmap
from collections.abc import Callable, Iterator
from functools import partial

from nbdist.wire.launch import RUNNING_ITEM

_NONE = -1
_slot = memoryview(bytearray(RUNNING_ITEM.pack(_NONE))).cast("q")
_counts: dict[int, Iterator[int]] = {}  # Of each item's calls of `log`, in this batch.


def show_in(crash_file: int) -> None:
    """The file is mapped, so that marking an item takes no system call."""
    global _slot
    _slot = memoryview(mmap.mmap(crash_file, RUNNING_ITEM.size)).cast("q")


def running() -> int | None:
    return None if _slot[0] == _NONE else _slot[0]


@contextlib.contextmanager
def marking() -> Iterator[Callable[[int], None]]:
    """For one batch. Gives the function to call with each item's index."""
    _counts.clear()
    try:
        yield partial(_slot.__setitem__, 0)
    finally:
        _slot[0] = _NONE


def count_entry() -> tuple[int | None, int]:
    """For a call of `log`: the running item, and how often it had logged before."""
    if (item := running()) is None:
        return None, 0
    return item, next(_counts.setdefault(item, itertools.count()))
