"""Finds the user's functions that a widget calls, which no cell's source leads to."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from nbdist.values import kinds
from nbdist.wire import scopes


class Callbacks(threading.local):
    """Widgets' messages may be handled on a thread of their own."""

    _frame: FrameType | None = None
    _stamp = 0

    def __init__(self, stamp: Callable[[], int], ended: Callable[[FrameType], None]) -> None:
        """`stamp` gives that of the latest call. `ended` hears of each that made no call.

        The trail has followed the others already.
        """
        self._stamp_now, self._ended = stamp, ended

    def expect(self) -> None:
        """For IPython's `pre_execute`, which a cell triggers too."""
        if sys._getframe(2).f_code.co_name == "handle_msg" and sys.getprofile() is None:
            sys.setprofile(self._on_event)

    def finish(self) -> None:
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)
        self._end()

    def _on_event(self, frame: FrameType, event: str, _: Any) -> None:
        if self._frame is not None:
            if frame is self._frame and event == "return":
                self._end()
        elif event == "call" and _is_users(frame):
            if not _others_follow(frame):
                sys.setprofile(None)  # It runs at its full speed.
            self._frame, self._stamp = frame, self._stamp_now()

    def _end(self) -> None:
        frame, self._frame = self._frame, None
        if frame and self._stamp == self._stamp_now():
            self._ended(frame)


def observers(owner: Any, attribute: Any) -> list[Any]:
    """What a widget calls when this attribute changes."""
    if not kinds.is_a(owner, "traitlets", "HasTraits"):
        return []
    tables = vars(owner).get("_trait_notifiers", {}).items()
    found = (table for name, table in tables if name == attribute or type(name) is not str)
    return [callback for table in found for listed in table.values() for callback in listed]


def click_handlers(button: Any) -> list[Any]:
    return list(button._click_handlers.callbacks)


def _is_users(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return module == "__main__" or scopes.is_users_module(module)


def _others_follow(frame: FrameType) -> bool:
    """Whether traitlets or ipywidgets has yet to reach the end of a list of callbacks."""
    while (caller := frame.f_back) and caller.f_code.co_name != "handle_msg":
        frame = caller
        listed: Any = ()
        if frame.f_code.co_name == "_notify_observers":
            listed = frame.f_locals.get("callables", ())
        elif type(owner := frame.f_locals.get("self")).__name__ == "CallbackDispatcher":
            listed = owner.callbacks  # type: ignore[union-attr]
        if len(listed) > 1 and not any(listed[-1] is value for value in frame.f_locals.values()):
            return True
    return False
