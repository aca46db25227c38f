"""Reads the frames that another thread is running, and changes nothing. Nothing else may.

In Python 3.11, `_current_frames`, `f_back` and `f_locals` can start a collection midway. If that
lets another thread run, whose frame then ends, the process crashes or hangs.
"""

from __future__ import annotations

import contextlib
import ctypes
import inspect
import sys
import threading
from collections.abc import Callable, Iterable
from types import CellType, FrameType
from typing import Any

from nbdist.wire.collector import without_collections

_WORD = ctypes.sizeof(ctypes.c_void_p)


def stacks(threads: Iterable[threading.Thread]) -> dict[threading.Thread, list[FrameType]]:
    """Of those that still run, outermost first. The caller's own frame is left out."""
    with without_collections():
        tops = sys._current_frames()
        tops[threading.get_ident()] = sys._getframe(2)  # One that held itself would keep tensors.
        return {t: with_callers(tops[t.ident]) for t in threads if t.ident in tops}


def ended(values: list[Any]) -> list[Any]:
    """Without the frames that run. Only Python 3.10 shows the collector what those hold."""
    if sys.version_info >= (3, 11):
        return values
    running = {id(frame) for stack in stacks(threading.enumerate()).values() for frame in stack}
    return [value for value in values if id(value) not in running]


def with_callers(frame: FrameType) -> list[FrameType]:
    """Outermost first."""
    frames = [frame]
    with without_collections():
        while caller := frames[-1].f_back:
            frames.append(caller)
    return frames[::-1]


def local_variables(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, `f_locals` also leaves a copy on the frame.

    That keeps the values alive, and overwrites what a debugger or a held job has put there.
    """
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:  # A cell's or a module's are its globals.
        return {}
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    cells = (*code.co_cellvars, *code.co_freevars)
    names = [*code.co_varnames, *cells]
    if sys.version_info >= (3, 11):  # An argument that is also a cell has one slot.
        names = list(dict.fromkeys(names))
    read, found = _reader(frame, names), {}
    for index, name in enumerate(names):
        with contextlib.suppress(ValueError, NameError):  # It is not bound.
            value = read(index)
            is_cell = name in cells and type(value) is CellType
            found[name] = value.cell_contents if is_cell else value
    return found


def _reader(frame: FrameType, names: list[str]) -> Callable[[int], Any]:
    """Each read is one call into C, so the frame cannot change under it."""
    if sys.version_info >= (3, 12):
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.py_object)
        get = signature(("PyFrame_GetVar", ctypes.pythonapi))
        return lambda index: get(frame, names[index])
    if sys.version_info >= (3, 11):  # The frame points to nine words, and then the slots.
        pointer = id(frame) + object.__basicsize__ + _WORD
        slots = ctypes.POINTER(ctypes.py_object).from_address(pointer)
        return lambda index: slots[9 + index]
    first = id(frame) + FrameType.__basicsize__ - _WORD
    return lambda index: ctypes.py_object.from_address(first + index * _WORD).value
