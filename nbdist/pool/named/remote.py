"""The kernel's stand-ins for the cluster and the supervisor that a daemon runs."""

from __future__ import annotations

import asyncio
import contextlib
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from nbdist.cluster import loop
from nbdist.cluster.members import Host, Member
from nbdist.cluster.roster import Roster
from nbdist.errors import NbdistError
from nbdist.output.jupyter import current_shell
from nbdist.output.record import Record
from nbdist.output.transcript import Transcript
from nbdist.pool.named import registry
from nbdist.pool.named.channel import Channel, HungUp
from nbdist.supervisor.actions import Outcome
from nbdist.supervisor.call import Call
from nbdist.supervisor.events import Cause
from nbdist.supervisor.interface import Standing
from nbdist.supervisor.switchboard import Switchboard
from nbdist.wire import messages as m
from nbdist.wire.parcel import Package

T = TypeVar("T")
_ANSWER_SECONDS = 5
# Jupyter interrupts a kernel just before it shuts it down, and that must not stop the job.
_SHUTDOWN_SECONDS = 0.25


class RemoteCluster(Roster):
    """Its members and hosts are a copy, which the daemon keeps up to date."""

    def __init__(self, name: str, channel: Channel) -> None:
        super().__init__("", is_local=True)
        self.name = name
        self.pid = 0  # The daemon's.
        self.has_left = False  # The pool goes on without this kernel.
        self._channel = channel
        channel.closed.add_done_callback(lambda _: self.goodbye("lost its process", False))

    def goodbye(self, why: str, lives_on: bool) -> None:
        way = "Its variables are gone; start again with %nbdist restart or a new DevicePool"
        if lives_on:
            way = f"It goes on; come back with %nbdist attach {shlex.quote(self.name)}"
        self.has_left |= lives_on and not self.broken
        self.broken = self.broken or f"pool {self.name!r} {why}. {way}"
        for member in self.members:
            member.ready = False

    def tell(self, rank: int, request: m.Request[Any]) -> None:
        self._channel.tell("tell", rank, request)

    def ask(self, rank: int, request: m.Request[T]) -> asyncio.Future[T]:
        return self._channel.ask("ask", rank, request)

    def ask_keeper(self, host: int, request: m.Request[T]) -> asyncio.Future[T]:
        return self._channel.ask("ask_keeper", host, request)

    async def leave(self) -> None:
        """Once the daemon has all that was sent, since shared memory ends with this process."""
        self.goodbye("is detached", True)
        await self.last_word("detach")

    async def last_word(self, word: str) -> None:
        with contextlib.suppress(HungUp, asyncio.TimeoutError):
            await asyncio.wait_for(self._channel.ask(word), _ANSWER_SECONDS)
        self._channel.close()
        await self._channel.closed

    def close(self) -> None:
        if self.has_left:
            return
        self.broken = self.broken or "the pool is stopped"
        loop.schedule(self.last_word("end")).result()
        entry = registry.find(self.name)
        if entry and entry.record["pid"] == self.pid:
            registry.stop(entry)
        registry.forget(self.name)


@dataclass
class _Open:
    call: Call
    began: bool = False
    released: bool = False
    ended: bool = False


class RemoteSupervisor:
    """It gives each `Call` the life that a supervisor in this process would."""

    standing: Standing

    def __init__(
        self, cluster: RemoteCluster, channel: Channel, on_death: Callable[[int], object]
    ) -> None:
        self._cluster = cluster
        self._channel = channel
        self._open: dict[int, _Open] = {}
        self._transcripts: WeakValueDictionary[str, Transcript] = WeakValueDictionary()
        self._latest: dict[int, Transcript] = {}  # A rank's threads may print after its call.
        self._metrics: list[dict[str, Any]] = []
        self._output = Switchboard()
        self.handlers: dict[str, Callable[..., Any]] = {
            "mirror": self._mirror,
            "show": self._show,
            "began": lambda id: self._begin(self._open[id]) if id in self._open else None,
            "delivered": lambda id, *news: self._open[id].call.on_receipt(*news),
            "ran": lambda id, *news: self._open[id].call.on_done(*news),
            "prompted": self._prompted,
            "released": self._released,
            "ended": self._ended,
            "rank_lost": on_death,
        }
        channel.closed.add_done_callback(self._give_up)

    def hold(self, call: Call) -> None:
        self._open[call.order.id] = _Open(call)
        self._transcripts[call.console.key] = call.console

    def submit(self, call: Call) -> None:
        def answered(answer: asyncio.Future[None]) -> None:
            error = answer.exception()
            is_told = isinstance(error, HungUp) and not self._cluster.broken  # By `_give_up`.
            if error and not is_told and call.order.id in self._open:
                self._fail(call, self._cluster.broken or f"the pool did not take the call: {error}")

        self.hold(call)
        record = call.console.copy() if call.purpose else Record(call.order.ranks, None)
        parts = {"runs": call.runs, "deliveries": call.deliveries, "purpose": call.purpose}
        asked = self._channel.ask("submit", call.order, call.console.key, record, parts)
        asked.add_done_callback(answered)

    def stop(self, calls: Sequence[Call] | None, cause: Cause) -> None:
        def send() -> None:
            if getattr(current_shell(), "exit_now", False):
                loop.schedule(self._cluster.leave())
            else:
                self._channel.tell("stop", ids, cause)

        ids = self._ids(calls)
        if cause is Cause.BUTTON and current_shell():
            asyncio.get_running_loop().call_later(_SHUTDOWN_SECONDS, send)
        else:
            self._channel.tell("stop", ids, cause)

    async def stop_and_wait(self, calls: Sequence[Call] | None, cause: Cause) -> None:
        with contextlib.suppress(HungUp):
            await self._channel.ask("stop_and_wait", self._ids(calls), cause)

    def _ids(self, calls: Sequence[Call] | None) -> list[int] | None:
        for call in calls or ():
            if call.order.id not in self._open and not call.outcome.done():
                self._release(call, Outcome(call.order, interrupted=True))  # It was never sent.
        return None if calls is None else [call.order.id for call in calls]

    async def pause(self, call: Call | None, paused: bool) -> None:
        await self._channel.ask("pause", call and [call.order.id], paused)

    async def metrics(self) -> list[dict[str, Any]]:
        """Once the pool is out of reach, those that were last read."""
        with contextlib.suppress(HungUp):
            self._metrics += await self._channel.ask("metrics", len(self._metrics))
        return list(self._metrics)

    # What the daemon says

    def _mirror(
        self, members: list[Member], hosts: list[Host], broken: str, standing: Standing
    ) -> None:
        cluster, self.standing = self._cluster, standing
        if not cluster.broken:
            cluster.members, cluster.hosts, cluster.broken = members, hosts, broken

    def _show(self, key: str, method: str, args: tuple[Any, ...]) -> None:
        if transcript := self._transcripts.get(key):
            self._output.post(getattr(transcript, method), *args)

    def _begin(self, entry: _Open) -> None:
        if not entry.began:
            entry.began = True
            if not entry.call.may_start():
                self.stop([entry.call], Cause.UNWANTED)

    def _prompted(self, id: int, rank: int, prompt: m.Prompt) -> None:
        self._output.after_output(self._open[id].call.inbox.put, (rank, prompt))

    def _released(self, outcome: Outcome, values: dict[int, Package]) -> None:
        entry = self._open[outcome.order.id]
        self._begin(entry)
        entry.released = True
        entry.call.values.update(values)
        self._latest.update(dict.fromkeys(outcome.ranks, entry.call.console))
        self._release(entry.call, outcome)
        if entry.ended:
            del self._open[outcome.order.id]

    def _release(self, call: Call, outcome: Outcome) -> None:
        self._output.after_output(call.release, outcome)

    def _ended(self, id: int) -> None:
        entry = self._open[id]
        entry.ended = True
        entry.call.runs.clear()
        entry.call.deliveries.clear()
        if entry.released:
            del self._open[id]

    def _fail(self, call: Call, why: str) -> None:
        if not self._open[call.order.id].released:
            self._released(Outcome(call.order, error=NbdistError(why)), {})
        if call.order.id in self._open:
            self._ended(call.order.id)

    def _give_up(self, _: object) -> None:
        for entry in list(self._open.values()):
            self._fail(entry.call, self._cluster.broken)
