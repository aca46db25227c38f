"""Finds the user's function that a widget's message calls, which no cell's source leads to."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from nbdist.wire import scopes


class Callback(threading.local):
    """Widgets' messages may be handled on a thread of their own."""

    _frame: FrameType | None = None
    _stamp = 0

    def __init__(self, stamp: Callable[[], int]) -> None:
        """`stamp` gives that of the latest call."""
        self._stamp_now = stamp

    def expect(self) -> None:
        """For IPython's `pre_execute`, which a cell triggers too."""
        if sys._getframe(2).f_code.co_name == "handle_msg" and sys.getprofile() is None:
            sys.setprofile(self._on_event)

    def _on_event(self, frame: FrameType, event: str, _: Any) -> None:
        module = str(frame.f_globals.get("__name__"))
        if event == "call" and (module == "__main__" or scopes.is_users_module(module)):
            sys.setprofile(None)  # It runs at its full speed.
            self._frame, self._stamp = frame, self._stamp_now()

    def take(self) -> FrameType | None:
        """Its frame, unless it called the pool: then the trail has followed it already."""
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)
        frame, self._frame = self._frame, None
        return frame if self._stamp == self._stamp_now() else None
