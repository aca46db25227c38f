"""One piece of work for the ranks, and everything that happens to it."""

from __future__ import annotations

import asyncio
import queue
from collections.abc import Callable
from dataclasses import dataclass, field

from nbdist.output.console import Console
from nbdist.supervisor.deadlock import Wait
from nbdist.wire import messages as m
from nbdist.wire.parcel import Buffer, Package

ANY_RANK = -1


@dataclass(eq=False)
class Call:
    """The caller's thread makes it and reads it once it ends. In between it is the IO loop's."""

    # What each rank gets. The one key ANY_RANK means whichever rank is free.
    runs: dict[int, tuple[m.Run, tuple[Package, ...]]]
    console: Console
    deaths_before: int  # It was planned for the ranks as they were after this many deaths.
    deliveries: dict[int, tuple[m.Deliver, tuple[Package, ...]]] = field(default_factory=dict)
    allowed: tuple[int, ...] = ()  # Limits ANY_RANK to these.
    names: frozenset[str] = frozenset()  # The notebook's that its code may reach.
    timeout: float | None = None
    may_start: Callable[[], bool] = lambda: True
    on_receipt: Callable[[int, m.Receipt], None] = lambda rank, receipt: None
    on_done: Callable[[int, m.Done], None] = lambda rank, done: None

    # Prompts for the waiting thread, then None when it should stop waiting.
    inbox: queue.SimpleQueue[tuple[int, m.Prompt] | None] = field(default_factory=queue.SimpleQueue)
    stamp: int = 0
    started: float = 0.0
    ranks: tuple[int, ...] = ()
    busy: set[int] = field(default_factory=set)  # Ranks that owe an answer.
    executing: set[int] = field(default_factory=set)  # Those of them that were sent users' code.
    results: dict[int, m.Done] = field(default_factory=dict)
    values: dict[int, list[Buffer]] = field(default_factory=dict)
    deaths: dict[int, m.Died] = field(default_factory=dict)
    freed: dict[int, Wait] = field(default_factory=dict)  # Ranks that waited in vain.
    error: BaseException | None = None  # Of the call itself, not of a rank's code.
    shown: set[int] = field(default_factory=set)  # Ranks whose failure is on the screen already.

    interrupts: int = 0
    timed_out: bool = False
    stopping_since: float | None = None
    stuck: set[int] = field(default_factory=set)  # Ranks that the user was warned about.
    killed: set[int] = field(default_factory=set)
    released: bool = False
    ended: bool = False
    settled: asyncio.Event = field(default_factory=asyncio.Event)  # It has ended, or is stuck.

    @property
    def is_shared_out(self) -> bool:
        return ANY_RANK in self.runs

    @property
    def noun(self) -> str:
        return "cell" if any(run.cell for run, _ in self.runs.values()) else "call"

    def release(self) -> None:
        """Let the caller go on."""
        if not self.released:
            self.released = True
            self.inbox.put(None)
