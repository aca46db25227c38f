"""Reads and writes the local variables of a function that is running."""

from __future__ import annotations

import contextlib
import ctypes
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

Scope = dict[str, Any]


@contextlib.contextmanager
def opened(frames: Iterable[FrameType]) -> Iterator[dict[FrameType, Scope]]:
    """A plain dict for each function's frame. What is rebound in it is rebound in the frame."""
    scopes = {f: _exchange(f, {}) for f in frames if f.f_code.co_flags & inspect.CO_OPTIMIZED}
    before = {frame: {name: id(v) for name, v in scope.items()} for frame, scope in scopes.items()}
    try:
        yield scopes
    finally:
        for frame, scope in scopes.items():
            _exchange(frame, {n: v for n, v in scope.items() if id(v) != before[frame].get(n)})


def _exchange(frame: FrameType, changes: Scope) -> Scope:
    variables = frame.f_locals
    variables.update(changes)
    found = dict(variables)
    if sys.version_info < (3, 13):  # Until then, f_locals is a copy that the frame keeps.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
        # It would keep this step's tensors alive. Code that called locals() has it too, and
        # Python 3.10 writes it back after tracing.
        if sys.version_info >= (3, 11) and sys.getrefcount(variables) <= 3:
            variables.clear()
    return found
