"""A call that runs while the notebook goes on."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class Job(Future[Any]):
    """A `concurrent.futures.Future` of a call's result. `cancel()` works while it is queued."""

    def __init__(self) -> None:
        super().__init__()
        self._interrupt: Callable[[], None] = lambda: None
        self._pause: Callable[[bool], None] = lambda paused: None

    def interrupt(self) -> None:
        """Stop the call on every rank. `result()` then raises KeyboardInterrupt."""
        self._interrupt()

    def pause(self) -> None:
        """Hold the job between two training steps. Returns once it stands there, or has ended.

        Calls then run as with `pool.options(now=True)`.
        """
        self._pause(True)

    def resume(self) -> None:
        """Let a paused job go on."""
        self._pause(False)

    def _follow(
        self, wait: Callable[[], Any], interrupt: Callable[[], None], pause: Callable[[bool], None]
    ) -> Job:
        def finish() -> None:
            try:
                result = wait()
            except BaseException as error:
                if not self.cancelled():
                    self.set_exception(error)
            else:
                self.set_result(result)

        self._interrupt, self._pause = interrupt, pause
        threading.Thread(target=finish, name="nbdist-job", daemon=True).start()
        return self

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        hint = " After a reload of the page, %nbdist watch shows its output."
        printer.text(repr(self) + hint * (not self.done()))

    def __repr__(self) -> str:
        if self.cancelled():
            return "<Job cancelled>"
        if not self.done():
            return f"<Job {'running' if self.running() else 'queued'}>"
        return f"<Job {'failed' if self.exception() else 'done'}>"
