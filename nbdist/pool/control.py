"""What the magics, the widget and the toolkit may ask of a pool, beside its public methods."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, cast

from nbdist.cluster import loop
from nbdist.cluster.polling import Poller
from nbdist.cluster.roster import Roster
from nbdist.devices.device import Device
from nbdist.devices.readings import Reading
from nbdist.engine import tasks
from nbdist.errors import SpecError
from nbdist.pool import memory, traces
from nbdist.supervisor.call import Call
from nbdist.supervisor.deadlock import Wait
from nbdist.supervisor.events import Cause
from nbdist.supervisor.interface import Standing, Supervising
from nbdist.supervisor.state import Status
from nbdist.values import kinds
from nbdist.values.per_rank import PerRank
from nbdist.wire import codec
from nbdist.wire import messages as m
from nbdist.wire.catalog import Catalog, Report, SyncCatalog, newest
from nbdist.wire.memory import Census, TakeCensus
from nbdist.wire.offers import Introduction
from nbdist.wire.traces import RankTrace, RecordsJob, TakeTrace
from nbdist.wire.traffic import Frame, Snapshot

_ANSWER_SECONDS = 0.3
_STACKS_SECONDS = 2.0
_INTRODUCTION_SECONDS = 10.0


@dataclass(frozen=True)
class RankStatus:
    rank: int
    host: str
    device: Device
    status: Status
    pid: int
    uuid: str | None
    wait: Wait | None
    silent: bool  # It has been asked something, and has not answered for seconds.
    replacements: int
    last_output: str

    @property
    def alive(self) -> bool:
        return self.status not in (Status.STARTING, Status.DEAD)

    def as_row(self) -> dict[str, Any]:
        device, state = self.device, self.status.value
        if self.silent:
            state += ", not answering"
        elif self.wait:
            state += f" in {self.wait.operation}"
        name = f"GPU {device.id}: {device.name}" if device.is_gpu else "CPU"
        row = {"rank": self.rank, "host": self.host, "device": name, "state": state}
        return row | {"pid": self.pid, "uuid": self.uuid}


@dataclass(frozen=True)
class PoolStatus:
    ranks: tuple[RankStatus, ...]
    backend: str
    trouble: str  # Why it cannot run all calls.
    broken: bool  # It cannot run any.
    has_job: bool  # A call runs that could be paused.


def status_of(cluster: Roster, standing: Standing) -> PoolStatus:
    members = cluster.members
    ranks = tuple(
        RankStatus(
            member.rank,
            member.hostname,
            member.device,
            standing.statuses[member.rank],
            member.pid,
            member.uuid,
            standing.waits[member.rank],
            member.rank in standing.silent,
            member.replacements,
            member.last_output,
        )
        for member in members
    )
    broken, backend = cluster.broken, members[0].spec.backend
    has_job = standing.has_job and not broken
    return PoolStatus(ranks, backend, broken or standing.trouble, bool(broken), has_job)


class Control:
    """Any thread may use it. The coroutines are for the IO loop, and wait for no main thread."""

    def __init__(
        self,
        cluster: Roster,
        supervisor: Supervising,
        run_now: Callable[..., PerRank[Any]],
        has_job: Callable[[], bool],
    ) -> None:
        self.has_job = has_job  # A map's items are none.
        self._run_now = run_now
        self.last_failed: list[int] = []  # Ranks that hold a failure's frames, the cause first.
        self._cluster = cluster
        self._supervisor = supervisor
        self._poller = Poller(cluster)

    def status(self) -> PoolStatus:
        return status_of(self._cluster, self._supervisor.standing)

    @property
    def is_broken(self) -> bool:
        return bool(self._cluster.broken)

    @property
    def is_paused(self) -> bool:
        """Whether a job is paused, or will be at its next step boundary."""
        return self._supervisor.standing.is_paused

    def pause(self, paused: bool, call: Call | None = None) -> None:
        """Pause or resume the running job. This does not wait for a boundary."""
        loop.schedule(self._supervisor.pause(call, paused)).result()

    def metrics(self) -> list[dict[str, Any]]:
        return loop.schedule(self._supervisor.metrics()).result()

    def interrupt(self, *, wait: bool = True) -> None:
        """Stop all that runs or is queued. `wait` until it has, or is known to be stuck."""
        stopping = loop.schedule(self._supervisor.stop_and_wait(None, Cause.COMMAND))
        if wait:
            stopping.result()

    def take_snapshot(self, name: str | None = None, only: str | None = None) -> Report:
        """During a job, at its next step boundary. A refusal is a SpecError."""
        reads = set(re.findall(r"(?:^|,)\s*(\w+)", only or ""))
        if only is None and (stateful := _stateful_names()):
            reads = stateful.intersection(set().union(*self._names_by_rank(_STACKS_SECONDS)))
        return cast(Report, self._on_snapshots("take", name, only, reads=reads))

    def roll_back(self, name: str | None = None, only: str | None = None) -> Report:
        record = self.catalog().find(name)
        reads = record.variables if record else set()
        return cast(Report, self._on_snapshots("roll_back", name, only, reads=reads))

    def drop_snapshots(self, names: list[str] | None) -> list[str]:
        """None drops all."""
        return list(self._on_snapshots("drop", names))

    def _on_snapshots(self, verb: str, *args: Any, reads: Collection[str] = ()) -> Any:
        """What the notebook did to `reads` arrives first, as for a cell. A job keeps its own."""
        reads = () if reads and self.status().has_job else reads
        answer = self._run_now(tasks.on_snapshots, verb, *args, reads=reads)[0]
        if isinstance(answer, SpecError):
            raise answer
        return answer

    def catalog(self) -> Catalog:
        """The pool's snapshots. The keepers know, so it waits for no rank."""
        asking = self._poller.keepers(SyncCatalog(), _STACKS_SECONDS)
        return newest(loop.schedule(asking).result().values())

    def free_cache(self) -> None:
        loop.soon(self._cluster.tell_living, m.FreeCache())

    def forget(self, key: str) -> None:
        """Drop what the ranks keep under this key. A finalizer may call it."""
        loop.soon(self._cluster.tell_living, m.Forget(key))

    def stacks(self) -> dict[int, Snapshot | None]:
        """None is a rank that did not answer."""
        ranks = range(len(self._cluster.members))
        asking = self._poller.ranks(dict.fromkeys(ranks, m.Probe()), _STACKS_SECONDS)
        found = loop.schedule(asking).result()
        return {rank: found.get(rank) for rank in ranks}

    def introductions(self) -> dict[int, Introduction]:
        requests = dict.fromkeys(range(len(self._cluster.members)), m.Introduce())
        return loop.schedule(self._poller.ranks(requests, _INTRODUCTION_SECONDS)).result()

    def names_on_ranks(self, seconds: float) -> set[str]:
        return set().union(*self._names_by_rank(seconds))

    def _names_by_rank(self, seconds: float) -> list[list[str]]:
        requests = dict.fromkeys(range(len(self._cluster.members)), m.ListNames())
        answers = loop.schedule(self._poller.ranks(requests, seconds)).result()
        return [answers.get(rank, []) for rank in requests]

    def memory(self, ranks: Iterable[int]) -> list[memory.Row]:
        return loop.schedule(memory.gather(self._cluster, ranks)).result()

    def records_job(self, ranks: Iterable[int]) -> bool:
        """Whether any of them needs more of the job's steps for its trace, or is late to say."""
        requests = dict.fromkeys(ranks, RecordsJob())
        answers = loop.schedule(self._poller.ranks(requests, _ANSWER_SECONDS)).result()
        members = self._cluster.members
        return any(answers.get(rank, members[rank].ready) for rank in requests)

    def traces(
        self, key: str, ranks: Iterable[int], zero: float, *, with_events: bool
    ) -> dict[int, RankTrace | str | None]:
        """Their times count from `zero` on this machine's clock. Text says why one is missing."""
        request = TakeTrace(key, zero, with_events)
        return loop.schedule(traces.gather(self._cluster, ranks, request)).result()

    async def places(self, ranks: Iterable[int]) -> dict[int, tuple[Frame, ...]]:
        return await self._poller.ranks(dict.fromkeys(ranks, m.Locate()), _ANSWER_SECONDS)

    async def holdings(self, ranks: Iterable[int]) -> dict[int, m.Holdings]:
        return await self._poller.ranks(dict.fromkeys(ranks, m.Weigh()), _ANSWER_SECONDS)

    async def censuses(self, ranks: Iterable[int]) -> dict[int, Census]:
        return await self._poller.ranks(dict.fromkeys(ranks, TakeCensus()), _ANSWER_SECONDS)

    async def readings(self) -> dict[int, Reading]:
        by_host = await self._poller.keepers(m.Sample(), _ANSWER_SECONDS)
        return {rank: reading for host in by_host.values() for rank, reading in host.items()}


def _stateful_names() -> set[str]:
    """The notebook's names that a snapshot would take if the ranks have them."""
    return {name for name, value in list(codec.main_namespace().items()) if kinds.has_state(value)}
