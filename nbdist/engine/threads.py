"""The threads that users' code and its libraries start on a rank."""

from __future__ import annotations

import os
import threading
import weakref
from itertools import islice, starmap
from types import FrameType

import torch

from nbdist.engine.frames import local_variables, stacks
from nbdist.engine.stack import is_users

_DISTRIBUTED = os.path.join(os.path.dirname(torch.__file__), "distributed")
_engines: set[threading.Thread] = set()
_old_daemons: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
communicating: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # They have used a group.


def note_engines() -> None:
    """Call it before any of users' code has run."""
    _engines.update(threading.enumerate())


def is_main(thread: threading.Thread) -> bool:
    """Native threads, such as autograd's, work for the main thread and count as part of it."""
    return thread is threading.main_thread() or isinstance(thread, threading._DummyThread)


def is_background(thread: threading.Thread) -> bool:
    return thread not in _engines and not is_main(thread)


def _background() -> list[threading.Thread]:
    alive = threading.enumerate()
    return [] if _engines.issuperset(alive) else list(filter(is_background, alive))


def any_at_work() -> bool:
    """Whether a background thread may yet make a collective.

    Libraries leave daemon threads and idle workers behind for good, so those do not count.
    """
    others = _background()
    return bool(others) and any(starmap(_is_at_work, stacks(others).items()))


def _is_at_work(thread: threading.Thread, frames: list[FrameType]) -> bool:
    if thread.daemon:
        files = (frame.f_code.co_filename for frame in frames)
        return thread in communicating or any(file.startswith(_DISTRIBUTED) for file in files)
    top = frames[-1]
    queue = local_variables(top).get("work_queue") if top.f_code.co_name == "_worker" else None
    return queue is None or not queue.empty()


def left_running() -> tuple[str, ...]:
    """The user's functions that threads are in as a call ends. A daemon thread counts once."""
    if not (others := [thread for thread in _background() if thread not in _old_daemons]):
        return ()
    _old_daemons.update(thread for thread in others if thread.daemon)
    found: set[str] = set()
    for frames in stacks(others).values():
        files = ((frame.f_code.co_filename, frame.f_code.co_name) for frame in frames)
        found.update(islice((name for file, name in files if is_users(file)), 1))
    return tuple(sorted(found))


def finish() -> None:
    """What Python does before it exits: end the executors, and wait for all but daemons."""
    for handler in reversed(getattr(threading, "_threading_atexits", ())):
        handler()
    for thread in _background():
        if not thread.daemon:
            thread.join()
