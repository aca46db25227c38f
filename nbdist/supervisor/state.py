"""The machine's state: the pool, its ranks and its calls."""

from __future__ import annotations

import enum
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from nbdist.supervisor import actions as do
from nbdist.supervisor import deadlock
from nbdist.supervisor.deadlock import Wait
from nbdist.supervisor.events import Order
from nbdist.wire import messages as m
from nbdist.wire.traffic import NEW_GROUP, Traffic

SILENT_SECONDS = 5.0
_ASK_AGAIN_SECONDS = 2.0


class Health(enum.Enum):
    READY = "ready"
    DAMAGED = "damaged"  # A repair starts when the running calls have ended.
    REPAIRING = "repairing"
    STALLED = "stalled"  # The repair waits for a rank. Calls run on the ranks that are free.
    DEGRADED = "degraded"  # The repair failed. Calls run without collectives.
    BROKEN = "broken"  # Nothing runs any more.


class Damage(enum.IntEnum):
    """What the next repair must mend. Each includes those before it."""

    NONE = 0
    REPLICAS = 1  # A rank failed, perhaps in an optimizer's step, so replicas may differ.
    MODELS = 2  # A forward or backward pass was cut short.
    GROUPS = 3


class Status(enum.Enum):
    """A rank's. FAILED is idle after an error, and WAITING is running but held up by a peer."""

    STARTING = "starting"
    IDLE = "idle"
    RUNNING = "running"
    WAITING = "waiting"
    PAUSED = "paused"
    FAILED = "failed"
    DEAD = "dead"


class Phase(enum.Enum):
    """A call's. It only moves forward, and may skip any."""

    QUEUED = "queued"
    DELIVERING = "delivering"
    RUNNING = "running"
    REPAIRING = "repairing"


@dataclass
class RankState:
    traffic: Traffic  # As of the end of its last call.
    status: Status = Status.IDLE
    wait: Wait | None = None
    death: m.Died | None = None
    doomed: bool = False  # We are ending it, so its death is no news.
    blank: bool = False  # A successor that this repair started, so it has nothing to lose.
    probe: int = 0  # The number of the last question to its side thread.
    probed_at: float = 0.0
    unheard_since: float | None = None


@dataclass
class Gathering:
    """A job's ranks are on their way to one step boundary."""

    since: float
    asks: dict[int, int]  # The ranks that have yet to tell their pace, by the question's number.
    paces: dict[int, m.Pace] = field(default_factory=dict)
    least: int | None = None  # The step to run to, once all have answered. 0 if any will do.
    counts_until: float = math.inf


@dataclass(eq=False)
class CallState:
    order: Order
    phase: Phase = Phase.QUEUED
    ranks: tuple[int, ...] = ()
    started: float = 0.0
    deadline: float = math.inf
    retried: bool = False  # A degraded pool has tried a repair for it.
    moving: set[int] = field(default_factory=set)  # Ranks whose data is on its way, in or out.
    working: set[int] = field(default_factory=set)  # Ranks whose main thread has its request.
    refusals: dict[str, list[int]] = field(default_factory=dict)
    results: dict[int, m.Done] = field(default_factory=dict)
    deaths: dict[int, m.Died] = field(default_factory=dict)
    vacant: frozenset[int] = frozenset()
    freed: dict[int, Wait] = field(default_factory=dict)
    error: BaseException | None = None
    failing_since: float | None = None
    shown: set[int] = field(default_factory=set)
    status_line: str = ""
    stops: int = 0
    timed_out: bool = False
    stopping_since: float | None = None
    warned: set[int] = field(default_factory=set)  # The user knows that a stop replaces these.
    killed: set[int] = field(default_factory=set)
    released: bool = False
    paused: bool = False
    lands_by: float | None = None  # It is stopped, but may run to a step boundary until then.
    gathering: Gathering | None = None
    held: dict[int, m.Held] = field(default_factory=dict)
    in_flight: dict[int, set[int]] = field(default_factory=dict)  # Its messages, while it is aside.

    @property
    def id(self) -> int:
        return self.order.id

    @property
    def busy(self) -> set[int]:
        return self.moving | self.working

    @property
    def is_job(self) -> bool:
        """Whether it can be held at a step boundary."""
        return not (self.order.any_rank or self.order.now)

    @property
    def is_left_to_run(self) -> bool:
        """Whether its ranks are at work, and nobody wants it at a step boundary."""
        is_wanted = self.paused or self.gathering or self.lands_by is not None
        return bool(self.moving or self.working) and not is_wanted

    @property
    def must_end(self) -> bool:
        return bool(self.stops or self.error or (self.deaths and not self.order.solo))

    @property
    def is_failing(self) -> bool:
        if self.order.solo:  # The other trials go on.
            return self.error is not None or self.stopping_since is not None
        failed = any(done.failure for done in self.results.values())
        return bool(failed or self.deaths or self.error or self.stopping_since is not None)

    def outcome(self, way_back: str = "") -> do.Outcome:
        return do.Outcome(
            self.order,
            self.ranks,
            dict(self.results),
            dict(self.deaths),
            self.vacant,
            dict(self.freed),
            self.error,
            frozenset(self.shown),
            self.stops > 0,
            self.timed_out,
            frozenset(self.killed),
            frozenset(self.working),
            way_back,
        )


def fresh_traffic(size: int, group_count: int = 1) -> Traffic:
    """Of a rank that has just joined its groups."""
    return Traffic({NEW_GROUP: tuple(range(size))}, {NEW_GROUP: group_count})


class State:
    """With the small steps that the machine, the watch and the repair all take."""

    def __init__(self, size: int, hosts: int, sees_whole_group: bool) -> None:
        self.hosts = hosts
        self.sees_whole_group = sees_whole_group  # Otherwise nothing can be judged or repaired.
        self.now = 0.0
        self.alarm = math.inf
        self.health = Health.READY
        self.why = ""  # It is stalled, degraded or broken.
        self.damage = Damage.NONE
        self.cut = ""  # What the last check of the links between hosts found.
        self.checking_links = False
        self.ranks = [RankState(fresh_traffic(size)) for _ in range(size)]
        self.deaths = 0
        self.unreported: dict[int, m.Died] = {}  # Deaths that no call has raised yet.
        self.way_back = ""  # To the training state from before the last death.
        self.queue: deque[CallState] = deque()
        self.active: list[CallState] = []
        self.aside: CallState | None = None  # A job whose ranks are all held at one boundary.
        self.aside_since = 0.0
        self.owed: dict[int, tuple[int, m.Request[Any] | None]] = {}  # None is a spawn.
        self.unsaid: list[str] = []  # Notes that had no call to show them, for the next one.
        self.actions: list[do.Action] = []
        self._asks = 0

    @property
    def calls(self) -> list[CallState]:
        return [*self.queue, *self.active, *filter(None, [self.aside])]

    def leftovers(self) -> dict[int, set[int]]:
        return deadlock.leftovers({number: rank.traffic for number, rank in enumerate(self.ranks)})

    def living(self) -> list[int]:
        return [number for number, rank in enumerate(self.ranks) if rank.status is not Status.DEAD]

    def silent(self) -> set[int]:
        return {
            number
            for number, rank in enumerate(self.ranks)
            if rank.unheard_since is not None and self.now - rank.unheard_since >= SILENT_SECONDS
        }

    def owing(self) -> set[int]:
        return {rank for rank, _ in self.owed.values()}

    @property
    def host_is_lost(self) -> bool:
        return any(rank.death and rank.death.exit_code is None for rank in self.ranks)

    def harm(self, damage: Damage) -> None:
        self.damage = max(self.damage, damage)
        if self.health is Health.READY and self.sees_whole_group:
            self.health = Health.DAMAGED

    def do(self, action: do.Action) -> None:
        self.actions.append(action)

    def wake_at(self, time: float) -> None:
        if time < self.alarm:
            self.alarm = time
            self.do(do.Wake(time))

    def ask(self, ranks: Iterable[int], request: m.Request[Any]) -> None:
        """The repair takes no further step until these ranks have answered or died."""
        for rank in ranks:
            self.owed[self.inquire(rank, request)] = rank, request

    def inquire(self, rank: int, request: m.Request[Any]) -> int:
        """Returns the number that the answer will have."""
        self._asks += 1
        self.do(do.Ask(self._asks, rank, request))
        return self._asks

    def spawn(self, number: int, touched: frozenset[str]) -> None:
        rank = self.ranks[number]
        rank.status, rank.blank = Status.STARTING, True
        self._asks += 1
        self.owed[self._asks] = number, None
        self.do(do.Spawn(self._asks, number, touched))

    def probe(self, request: m.Request[Any]) -> None:
        """Ask the side threads. One that has not answered the last time is asked less often."""
        for number, rank in enumerate(self.ranks):
            if rank.status in (Status.STARTING, Status.DEAD):  # Nothing is routed to it.
                continue
            if rank.unheard_since is None:
                rank.unheard_since = self.now
            elif self.now - rank.probed_at < _ASK_AGAIN_SECONDS:
                continue
            rank.probe, rank.probed_at = self.inquire(number, request), self.now

    def abort_groups(self) -> None:
        """It is asked, not told, so that a late abort cannot hit the next groups."""
        aborting = {rank for rank, request in self.owed.values() if request == m.Abort()}
        started = (r for r in self.living() if self.ranks[r].status is not Status.STARTING)
        self.ask([rank for rank in started if rank not in aborting], m.Abort())

    def check_links(self) -> None:
        if not self.checking_links:
            self.checking_links = True
            self.do(do.CheckLinks())

    def kill(self, rank: int) -> None:
        self.ranks[rank].doomed = True
        self.do(do.Kill(rank))

    def note(self, text: str) -> None:
        """To the call that the repair is for. If its caller has gone on, to the next call."""
        hearers = [c for c in self.active if c.phase is Phase.REPAIRING and not c.released]
        if hearers:
            self.do(do.Say(hearers[0].id, text))
        elif text not in self.unsaid:
            self.unsaid.append(text)

    def show_status(self, call: CallState, text: str) -> None:
        if text != call.status_line and not call.order.any_rank:  # A map shows its own progress.
            call.status_line = text
            self.do(do.ShowStatus(call.id, text))

    def release(self, call: CallState) -> None:
        if not call.released:
            self.do(do.Release(call.outcome(self.way_back)))
            call.released = True
