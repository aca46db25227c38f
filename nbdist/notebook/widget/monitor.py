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
from typing import TYPE_CHECKING, Any, TypeVar

from nbdist.cluster.cluster import Cluster
from nbdist.cluster.members import Member, State
from nbdist.devices.device import Device
from nbdist.devices.readings import Reading
from nbdist.supervisor.deadlock import Wait
from nbdist.supervisor.places import users_frame
from nbdist.wire import messages as m
from nbdist.wire.traffic import Frame, Snapshot

if TYPE_CHECKING:
    from nbdist.pool.device_pool import DevicePool

T = TypeVar("T")
HISTORY_SECONDS = 60
PERIOD_SECONDS = 0.8
_ANSWER_SECONDS = 0.3
_SILENT_SECONDS = 2.0  # Until then, a rank that does not answer is shown where it last was.
_VARIABLES = 6
_VARIABLES_SECONDS = 5.0  # Listing them takes the GIL from the rank, so it is done less often.
_UNWEIGHED = m.Holdings(None, None, ())
_BUSY = (State.RUNNING, State.WAITING)

Trace = tuple[tuple[float, float | None], ...]  # Each sample's age in seconds, and its value.


@dataclass(frozen=True)
class RankView:
    rank: int
    host: str
    device: Device
    state: str  # The value of a `State`, or "stopped".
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
    variables: tuple[m.Variable, ...] | None = None  # None until the rank has listed them.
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
        self, view: RankView, now: float, snapshot: Snapshot | None, *, awaited: bool
    ) -> RankView:
        """Remember `view`, and return it with what takes more than one sample to know."""
        self._readings.append((now, view.reading))
        while now - self._readings[0][0] > HISTORY_SECONDS:
            self._readings.popleft()
        busy = view.state in (state.value for state in _BUSY)
        if snapshot or not busy or not self._heard:
            stack = snapshot.stack if snapshot and busy else ()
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
        self._pool = pool
        self._cluster: Cluster | None = None
        self._histories: dict[int, History] = {}
        self._asked: dict[tuple[int, m.Request[Any]], asyncio.Future[Any]] = {}
        self._listings: dict[tuple[int, int], tuple[float, m.Holdings]] = {}  # By rank and pid.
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
        cluster, supervisor = self._pool._cluster, self._pool._supervisor
        if cluster is not self._cluster:
            self._cluster, self._histories, self._asked = cluster, {}, {}
        if cluster.broken:
            return [self._view(member) for member in cluster.members]

        async def snapshots() -> dict[int, Snapshot]:
            return await supervisor.watcher.snapshots() if supervisor.active else {}

        ready = [x for x in cluster.members if x.state not in (State.STARTING, State.DEAD)]
        weighings = {x.rank: m.Weigh(0) for x in ready if x.device.is_gpu}
        weighings |= {x.rank: m.Weigh(_VARIABLES) for x in ready if self._is_due_a_listing(x)}
        by_host, holdings, seen = await asyncio.gather(
            self._answers(cluster.ask_keeper, dict.fromkeys(range(len(cluster.hosts)), m.Sample())),
            self._answers(cluster.ask, weighings),
            snapshots(),
        )
        readings = {rank: reading for host in by_host.values() for rank, reading in host.items()}
        now, waiting = time.monotonic(), supervisor.waiting
        awaited = stragglers(waiting)
        views = []
        for member in cluster.members:
            rank = member.rank
            if rank in holdings and weighings[rank].variables:
                self._listings[rank, member.pid] = now, holdings[rank]
            listing = self._listings.get((rank, member.pid))
            view = replace(
                self._view(member),
                collective=waiting[rank].operation if rank in waiting else "",
                reading=readings.get(rank, Reading()),
                holdings=holdings.get(rank, _UNWEIGHED),
                variables=listing[1].variables if listing else None,
            )
            history = self._histories.setdefault(rank, History())
            views.append(history.extend(view, now, seen.get(rank), awaited=rank in awaited))
        return views

    def _is_due_a_listing(self, member: Member) -> bool:
        listing = self._listings.get((member.rank, member.pid))
        return listing is None or time.monotonic() - listing[0] > _VARIABLES_SECONDS

    def _view(self, member: Member) -> RankView:
        return RankView(
            member.rank,
            member.hostname,
            member.device,
            "stopped" if self._pool.closed else member.state.value,
            member.pid,
            replaced=member.replacements > 0,
            last_output=member.last_output,
        )

    async def _answers(
        self,
        ask: Callable[[int, m.Request[T]], asyncio.Future[T]],
        requests: Mapping[int, m.Request[T]],
    ) -> dict[int, T]:
        """Of those who answer in time. One who is late is not asked again, and counts next time."""
        for key in requests.items():
            if key not in self._asked:
                self._asked[key] = ask(*key)
        futures = {key: self._asked[key] for key in requests.items()}
        if futures:
            await asyncio.wait(futures.values(), timeout=_ANSWER_SECONDS)
        done = {key: future for key, future in futures.items() if future.done()}
        for key in done:
            self._asked.pop(key, None)
        return {who: future.result() for (who, _), future in done.items() if not future.exception()}


def _line(stack: tuple[Frame, ...]) -> Frame | None:
    return users_frame(stack) or (stack[-1] if stack else None)
