"""Samples what each rank is doing, for the widget.

Readings come from each host's keeper and stacks from each rank's side thread, so nothing waits for
a rank's main thread. Everything here belongs to the IO loop.
"""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from nbdist.devices.device import Device
from nbdist.devices.readings import Reading
from nbdist.pool.control import Control, RankStatus
from nbdist.supervisor.deadlock import Wait
from nbdist.supervisor.places import users_frame
from nbdist.supervisor.state import Status
from nbdist.wire import messages as m
from nbdist.wire.memory import Census, Holder
from nbdist.wire.traffic import Frame

if TYPE_CHECKING:
    from nbdist.pool.device_pool import DevicePool

HISTORY_SECONDS = 60
PERIOD_SECONDS = 0.8
_SILENT_SECONDS = 2.0  # Until then, a rank that does not answer is shown where it last was.
_CENSUS_SECONDS = 5.0
_CENSUS_SHARE = 0.01  # A census takes the GIL from the rank, so a slow one is taken less often.
_UNWEIGHED = m.Holdings(None, None)
_BUSY = (Status.RUNNING, Status.WAITING, Status.PAUSED)

Trace = tuple[tuple[float, float | None], ...]  # Each sample's age in seconds, and its value.


@dataclass(frozen=True)
class RankView:
    rank: int
    host: str
    device: Device
    state: str  # The value of a `Status`, "stopped" or "detached".
    pid: int = 0
    collective: str = ""  # The one that it waits in.
    straggler: bool = False
    replaced: bool = False
    silent: bool = False  # It is running, and does not say where.
    stack: tuple[Frame, ...] = ()
    line: Frame | None = None
    line_seconds: float = 0.0
    reading: Reading = field(default_factory=Reading)
    use: Trace = ()
    memory: Trace = ()
    holdings: m.Holdings = _UNWEIGHED
    holders: tuple[Holder, ...] | None = None  # None until the rank has listed them.
    last_output: str = ""


def stragglers(waiting: Mapping[int, Wait]) -> set[int]:
    """The ranks that others wait for, unless they are the majority."""
    awaited = {peer for wait in waiting.values() for peer in wait.peers} - waiting.keys()
    return awaited if len(awaited) <= len(waiting) else set()


class History:
    """What earlier samples say about one rank."""

    def __init__(self) -> None:
        self._readings: deque[tuple[float, Reading]] = deque()
        self._stack: tuple[Frame, ...] = ()
        self._line_since = self._heard = 0.0
        self._was_awaited = False

    def extend(
        self, view: RankView, now: float, seen: tuple[Frame, ...] | None, *, awaited: bool
    ) -> RankView:
        """Remember `view`, and return it with what takes more than one sample to know."""
        self._readings.append((now, view.reading))
        while now - self._readings[0][0] > HISTORY_SECONDS:
            self._readings.popleft()
        busy = view.state in (state.value for state in _BUSY)
        if seen is not None or not busy or not self._heard:
            stack = seen if seen and busy else ()
            if _line(stack) != _line(self._stack):
                self._line_since = now
            self._stack, self._heard = stack, now
        silent = now - self._heard > _SILENT_SECONDS
        # In every step some rank is the last, so once is not enough.
        straggler, self._was_awaited = awaited and self._was_awaited and busy, awaited
        return replace(
            view,
            straggler=straggler,
            silent=silent,
            stack=self._stack,
            line=None if silent else _line(self._stack),
            line_seconds=now - (self._heard if silent else self._line_since),
            use=tuple((now - then, past.utilization) for then, past in self._readings),
            memory=tuple((now - then, past.memory_used) for then, past in self._readings),
        )


class Monitor:
    """Follows a pool, also through a restart."""

    def __init__(self, pool: DevicePool) -> None:
        self.pool = pool
        self._control: Control | None = None
        self._histories: dict[int, History] = {}
        self._listings: dict[tuple[int, int], tuple[float, Census]] = {}  # By rank and pid.
        self._task: asyncio.Task[None] | None = None

    def start(self, on_sample: Callable[[list[RankView]], None]) -> None:
        async def keep_sampling() -> None:
            while True:
                started = time.monotonic()
                on_sample(await self.sample())
                await asyncio.sleep(max(PERIOD_SECONDS + started - time.monotonic(), 0.1))

        self._task = self._task or asyncio.create_task(keep_sampling())

    def stop(self) -> None:
        if self._task is not None:
            self._task.cancel()
            self._task = None

    async def sample(self) -> list[RankView]:
        control = self.pool._control
        if control is not self._control:
            self._control, self._histories = control, {}
        before = control.status()
        if before.broken:
            return [self._view(rank) for rank in before.ranks]
        readings, holdings, censuses, seen = await asyncio.gather(
            control.readings(),
            control.holdings(x.rank for x in before.ranks if x.device.is_gpu),
            control.censuses(x.rank for x in before.ranks if self._is_due_a_listing(x)),
            control.places(x.rank for x in before.ranks if x.status in _BUSY),
        )
        now, ranks = time.monotonic(), control.status().ranks
        awaited = stragglers({x.rank: x.wait for x in ranks if x.wait})
        views = []
        for status in ranks:
            rank = status.rank
            if rank in censuses:
                self._listings[rank, status.pid] = now, censuses[rank]
            listing = self._listings.get((rank, status.pid))
            view = replace(
                self._view(status),
                collective=status.wait.operation if status.wait else "",
                reading=readings.get(rank, Reading()),
                holdings=holdings.get(rank, _UNWEIGHED),
                holders=listing[1].holders if listing else None,
            )
            history = self._histories.setdefault(rank, History())
            views.append(history.extend(view, now, seen.get(rank), awaited=rank in awaited))
        return views

    def _is_due_a_listing(self, status: RankStatus) -> bool:
        listing = self._listings.get((status.rank, status.pid))
        if listing is None:
            return True
        taken, census = listing
        return time.monotonic() - taken > max(_CENSUS_SECONDS, census.cpu_seconds / _CENSUS_SHARE)

    def _view(self, status: RankStatus) -> RankView:
        return RankView(
            status.rank,
            status.host,
            status.device,
            self.pool._ending or status.status.value,
            status.pid,
            replaced=status.replacements > 0,
            last_output=status.last_output,
        )


def _line(stack: tuple[Frame, ...]) -> Frame | None:
    return users_frame(stack) or (stack[-1] if stack else None)
