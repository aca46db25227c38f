"""Arrays that share memory in the notebook. A rank has a separate copy of each."""

from __future__ import annotations

import bisect
import contextlib
import itertools
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

from nbdist.values import kinds

_WORK = 10_000  # Of NumPy's search for a common element. Past it, they count as sharing one.


class Layout(NamedTuple):
    """Where an array's elements are, in bytes. Devices and the host share one address space."""

    start: int
    end: int
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    item_size: int

    def overlaps(self, other: Layout) -> bool:
        """Exactly, since two columns of a table have no element in common."""
        import numpy

        try:
            return numpy.shares_memory(self._outline(), other._outline(), _WORK)  # type: ignore[arg-type, unused-ignore]
        except Exception:  # TooHardError, whose module depends on NumPy's version.
            return True

    def _outline(self) -> Any:
        """An array whose elements must never be read."""
        import numpy

        fields = {"data": (self.first, True), "shape": self.shape, "strides": self.strides}
        interface = {**fields, "typestr": f"|V{self.item_size}", "version": 3}
        return numpy.asarray(SimpleNamespace(__array_interface__=interface))


def layout_of(array: Any) -> Layout | None:
    with contextlib.suppress(RuntimeError, ValueError):  # A sparse or lazy tensor.
        if kinds.is_tensor(array):
            first, size = array.data_ptr(), array.element_size()
            strides = tuple(step * size for step in array.stride())
        elif kinds.is_ndarray(array) or kinds.is_cupy_array(array):
            first = array.ctypes.data if kinds.is_ndarray(array) else array.data.ptr
            size, strides = array.itemsize, array.strides
        else:
            return None
        if first and all(shape := tuple(array.shape)):
            reaches = [step * (count - 1) for step, count in zip(strides, shape, strict=True)]
            start = first + sum(reach for reach in reaches if reach < 0)
            return Layout(start, start + sum(map(abs, reaches)) + size, first, shape, strides, size)
    return None


class Array(Protocol):
    number: int
    layout: Layout | None  # As it was last seen.

    def get(self) -> Any: ...


class Regions:
    """Arrays, sorted for finding those that a layout overlaps."""

    def __init__(self, arrays: Iterable[Array]) -> None:
        placed = [(array.layout, array) for array in arrays if array.layout]
        self._sorted = sorted(placed, key=lambda pair: pair[0].start)
        self._starts = [layout.start for layout, _ in self._sorted]
        self._ends = list(itertools.accumulate((layout.end for layout, _ in self._sorted), max))

    def __bool__(self) -> bool:
        return bool(self._sorted)

    def overlapped_by(self, layout: Layout, *, or_equal: bool) -> Iterator[int]:
        first = bisect.bisect_right(self._ends, layout.start)
        for other, array in self._sorted[first : bisect.bisect_left(self._starts, layout.end)]:
            shares = or_equal if other == layout else layout.overlaps(other)
            if shares and layout_of(array.get()) == other:  # Or its memory has gone to another.
                yield array.number
