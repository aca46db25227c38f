"""One piece of work for the ranks, as its caller and the supervisor's shell hold it."""

from __future__ import annotations

import queue
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

from nbdist.output.transcript import Transcript
from nbdist.supervisor.actions import Outcome
from nbdist.supervisor.events import Order
from nbdist.wire import messages as m
from nbdist.wire.frozen import frozen
from nbdist.wire.parcel import Package

ANY_RANK = -1
Runs = dict[int, tuple[m.Run, tuple[Package, ...]]]

_JOB_SECONDS = 10


@frozen
class Purpose:
    """What another kernel must know to take over a user's call."""

    title: str
    background: bool = False
    out: str | None = None
    reduce: str | None = None
    began: float = field(default_factory=time.time)

    def is_job(self, now: float) -> bool:
        """Whether someone may want to see it again."""
        return self.background or now - self.began >= _JOB_SECONDS


@dataclass(frozen=True, eq=False)
class Call:
    """The shell takes the packages out as it sends them, and puts `values` in before `outcome`."""

    order: Order
    runs: Runs  # What each rank gets. An order for any rank has the one key ANY_RANK.
    deliveries: dict[int, tuple[m.Deliver, tuple[Package, ...]]]
    console: Transcript
    names: frozenset[str]  # The notebook's that its code may reach.
    on_receipt: Callable[[int, m.Receipt], None]
    on_done: Callable[[int, m.Done], None]
    keeps_failure: bool = False  # It is the debugger, which is no failure to debug.
    late_notes: Callable[[], list[str]] = list  # For the caller's thread, once it has ended.
    may_start: Callable[[], bool] = lambda: True  # Asked once, even if it never starts.
    on_end: Callable[[], None] = lambda: None  # No rank runs it any more.
    purpose: Purpose | None = None  # None for nbdist's own calls, and for a map's.
    # Prompts for the waiting thread, then None when there is an outcome.
    inbox: queue.SimpleQueue[tuple[int, m.Prompt] | None] = field(default_factory=queue.SimpleQueue)
    values: dict[int, Package] = field(default_factory=dict)
    outcome: Future[Outcome] = field(default_factory=Future)

    def run_on(self, rank: int) -> tuple[m.Run, tuple[Package, ...]]:
        return self.runs[ANY_RANK if self.order.any_rank else rank]

    def release(self, outcome: Outcome) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)
            self.inbox.put(None)

    @property
    def results(self) -> Mapping[int, m.Done]:
        return self.outcome.result().results if self.outcome.done() else {}
