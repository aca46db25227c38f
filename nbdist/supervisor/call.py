"""One piece of work for the ranks, as its caller and the supervisor's shell hold it."""

from __future__ import annotations

import queue
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

from nbdist.output.console import Console
from nbdist.supervisor.actions import Outcome
from nbdist.supervisor.events import Order
from nbdist.wire import messages as m
from nbdist.wire.parcel import Buffer, Package

ANY_RANK = -1
Runs = dict[int, tuple[m.Run, tuple[Package, ...]]]


@dataclass(frozen=True, eq=False)
class Call:
    """The shell takes the packages out as it sends them, and puts `values` in before `outcome`."""

    order: Order
    runs: Runs  # What each rank gets. An order for any rank has the one key ANY_RANK.
    deliveries: dict[int, tuple[m.Deliver, tuple[Package, ...]]]
    console: Console
    names: frozenset[str]  # The notebook's that its code may reach.
    on_receipt: Callable[[int, m.Receipt], None]
    on_done: Callable[[int, m.Done], None]
    keeps_failure: bool = False  # It is the debugger, which is no failure to debug.
    may_start: Callable[[], bool] = lambda: True  # Asked once, even if it never starts.
    # Prompts for the waiting thread, then None when there is an outcome.
    inbox: queue.SimpleQueue[tuple[int, m.Prompt] | None] = field(default_factory=queue.SimpleQueue)
    values: dict[int, list[Buffer]] = field(default_factory=dict)
    outcome: Future[Outcome] = field(default_factory=Future)

    @property
    def results(self) -> Mapping[int, m.Done]:
        return self.outcome.result().results if self.outcome.done() else {}
