"""The jobs that `%nbdist watch` can show: those that run, and the last that ended."""

from __future__ import annotations

import copy
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nbdist.errors import interruption
from nbdist.output.console import Console
from nbdist.output.transcript import Transcript
from nbdist.pool.job import Job
from nbdist.supervisor.call import Call, Purpose

_WAKE_SECONDS = 0.25  # A signal that lands in another thread does not end a wait.


@dataclass(eq=False)
class Watchable:
    purpose: Purpose
    transcript: Transcript
    job: Callable[[], Job | None]  # Its result lives only as long as someone else wants it.
    error: BaseException | None = None
    ended: threading.Event = field(default_factory=threading.Event)

    def watch(self, console: Console) -> Any:
        """Show all of it there, and end as it does."""
        self.transcript.follow(console)
        try:
            while not self.ended.wait(_WAKE_SECONDS):
                pass
        except KeyboardInterrupt:
            raise interruption("the watching has ended, and the job goes on") from None
        finally:
            self.transcript.unfollow(console)
            console.close()
        if self.error is not None:
            raise copy.copy(self.error)
        return job.result() if (job := self.job()) else None


class Watchlist:
    def __init__(self) -> None:
        self._open: dict[int, Watchable] = {}
        self._last: Watchable | None = None

    def current(self) -> Watchable | None:
        return next(iter(self._open.copy().values()), self._last)

    def add(self, call: Call, job: Job | None = None) -> None:
        if call.purpose and not call.order.now:
            reference = weakref.ref(job) if job else lambda: None
            self._open[call.order.id] = Watchable(call.purpose, call.console, reference)

    def end(self, call: Call, error: BaseException | None) -> None:
        if entry := self._open.get(call.order.id):
            entry.error = copy.copy(error)  # Without the traceback, which holds users' frames.
            started = call.outcome.done() and call.outcome.result().ranks
            if started and entry.purpose.is_job(time.time()):
                self._last = entry
            del self._open[call.order.id]
            entry.ended.set()
