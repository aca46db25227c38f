"""The two threads that serve all pools, whatever the notebook is doing."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_loops: dict[str, asyncio.AbstractEventLoop] = {}
os.register_at_fork(after_in_child=_loops.clear)


def _running(name: str) -> asyncio.AbstractEventLoop:
    if name not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(name, loop) is loop:
            threading.Thread(target=loop.run_forever, name=name, daemon=True).start()
        else:  # Another thread was first.
            loop.close()
    return _loops[name]


def io_loop() -> asyncio.AbstractEventLoop:
    """Talks to the ranks and runs the supervisor, so nothing on it may be slow."""
    return _running("nbdist")


def output_loop() -> asyncio.AbstractEventLoop:
    """Draws, and writes to streams and files, any of which may block."""
    return _running("nbdist-output")


def schedule(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(coroutine, io_loop())


def soon(callback: Callable[..., object], *args: Any) -> None:
    io_loop().call_soon_threadsafe(callback, *args)


def draw(callback: Callable[..., object], *args: Any) -> None:
    output_loop().call_soon_threadsafe(callback, *args)


def drawn() -> Future[None]:
    """Done when all that is to be drawn so far has been."""
    return asyncio.run_coroutine_threadsafe(asyncio.sleep(0), output_loop())


def draw_later(seconds: float, callback: Callable[[], object]) -> None:
    draw(output_loop().call_later, seconds, callback)
