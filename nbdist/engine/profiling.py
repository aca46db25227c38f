"""Profiles a cell on a rank, for `%%prun --profile`."""

from __future__ import annotations

import contextlib
import cProfile
import marshal
import os
import sys
from collections.abc import Callable, Iterator
from threading import get_ident

_ENGINE = os.path.dirname(__file__) + os.sep
_recorded: list[cProfile.Profile] = []


@contextlib.contextmanager
def recording(wanted: bool) -> Iterator[None]:
    """Adds to the running cell's profile."""
    if not wanted:
        yield
        return
    if not _recorded:
        _recorded.append(cProfile.Profile())
    with _recorded[0]:
        _keep_to_this_thread()
        yield


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """A held job's profile leaves out the calls that run meanwhile, which may have their own."""
    if not _recorded:
        yield
        return
    profile = _recorded.pop()
    profile.disable()
    try:
        yield
    finally:
        _recorded[:] = [profile]
        profile.enable()
        _keep_to_this_thread()


def _keep_to_this_thread() -> None:
    """From Python 3.12 cProfile hears every thread, and would charge the cell's time to ours."""
    monitoring = getattr(sys, "monitoring", None)
    if monitoring is None:
        return
    own = get_ident()

    def filtered(callback: Callable[..., object]) -> Callable[..., object]:
        return lambda *args: callback(*args) if get_ident() == own else None

    tool, events = monitoring.PROFILER_ID, set(vars(monitoring.events).values()) - {0}
    callbacks = {event: monitoring.register_callback(tool, event, None) for event in events}
    for event, callback in callbacks.items():
        monitoring.register_callback(tool, event, callback and filtered(callback))


def take() -> bytes:
    """The last cell's profile in the format of a pstats file, or nothing if it made none."""
    if not _recorded:
        return b""
    profile = _recorded.pop()
    profile.create_stats()
    stats = {key: row for key, row in profile.stats.items() if not key[0].startswith(_ENGINE)}
    return marshal.dumps(stats)
