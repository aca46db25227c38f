"""The shell around the machine: it feeds it events, and carries out its actions.

    callers, ranks, the clock -> events -> Machine -> actions -> ranks, consoles, callers

It decides nothing. Everything here belongs to the IO loop.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
import traceback
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nbdist.cluster.cluster import Cluster
from nbdist.cluster.courier import Courier
from nbdist.cluster.link import Gone
from nbdist.cluster.mesh import find_cut
from nbdist.errors import NbdistError
from nbdist.supervisor import actions as do
from nbdist.supervisor import events as on
from nbdist.supervisor import story
from nbdist.supervisor.call import Call
from nbdist.supervisor.interface import Standing
from nbdist.supervisor.machine import Machine
from nbdist.supervisor.switchboard import Switchboard
from nbdist.wire import messages as m
from nbdist.wire.frozen import evolve
from nbdist.wire.parcel import Package, Parcel

_SHOW_TRANSFER_SECONDS = 1.0
_STOP_SECONDS = 10
_TICK_SECONDS = 0.005  # The machine's clock may be this far behind.


def transfer_status(moved: int, total: int) -> str | None:
    return f"moving data: {moved >> 20:,} of {total >> 20:,} MiB" if moved < total else None


@dataclass
class _Open:
    """A call that has not ended."""

    call: Call
    courier: Courier | None = None  # Once it has begun.
    tasks: dict[int, asyncio.Future[Any]] = field(default_factory=dict)  # What each rank is at.
    is_look: bool = False
    released: bool = False


class Supervisor:
    def __init__(
        self,
        cluster: Cluster,
        on_death: Callable[[int], m.MarkLost],
        *,
        sees_whole_group: bool = True,
    ) -> None:
        size, hosts = len(cluster.members), len(cluster.hosts)
        self.machine = Machine(size, hosts=hosts, sees_whole_group=sees_whole_group)
        self.switchboard = Switchboard()
        self._cluster = cluster
        self._on_death = on_death
        self._open: dict[int, _Open] = {}
        self._lost: dict[int, m.MarkLost] = {}  # What each dead rank had assigned.
        self._events: deque[on.Event] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()
        cluster.on_event = self._on_rank_event
        cluster.on_broken = lambda: self._feed(on.Broke(cluster.broken))

    @property
    def standing(self) -> Standing:
        return Standing.of(self.machine.state)

    async def metrics(self) -> list[dict[str, Any]]:
        return list(self.switchboard.metrics)

    # Events in

    def submit(self, call: Call) -> None:
        self._open[call.order.id] = _Open(call)
        self._feed(on.Submitted(call.order))

    def stop(self, calls: Sequence[Call] | None, cause: on.Cause) -> None:
        for call in calls or ():
            if call.order.id not in self._open:  # The stop button may have kept it from us.
                self._release(call, do.Outcome(call.order, interrupted=True))
        ids = None if calls is None else tuple(call.order.id for call in calls)
        self._feed(on.Stopped(ids, cause))

    async def pause(self, call: Call | None, paused: bool) -> None:
        self._feed(on.Paused(None if call is None else call.order.id, paused))

    async def stop_and_wait(self, calls: Sequence[Call] | None, cause: on.Cause) -> None:
        async def settled() -> None:
            while self.machine.is_stopping:
                self._changed.clear()
                await self._changed.wait()

        self.stop(calls, cause)
        with contextlib.suppress(asyncio.TimeoutError):  # They may catch the interrupt.
            await asyncio.wait_for(settled(), _STOP_SECONDS)

    def _on_rank_event(self, rank: int, event: m.Event) -> None:
        if isinstance(event, m.Died):
            self.switchboard.drop_held_logs()
            self._feed(on.Died(rank, event))
        elif isinstance(event, m.Prompt):
            self._feed(on.Prompted(rank, event))
        elif isinstance(event, m.Held):
            self._feed(on.Held(rank, event))
        elif not isinstance(event, (m.Reply, m.Hello)):
            self.switchboard.receive(rank, event, groups_broken=self.machine.groups_are_broken)

    def _feed(self, event: on.Event) -> None:
        """An event that an action causes waits until the actions before it are done."""
        events, is_nested = self._events, bool(self._events)
        now = time.monotonic()
        if now > self.machine.state.now + _TICK_SECONDS and not isinstance(event, on.Tick):
            events.append(on.Tick(now))
        events.append(event)
        while events and not is_nested:
            health = self.machine.state.health
            story.tell(events[0])
            for action in self._guarded(self.machine.handle, events[0]) or ():
                story.tell(action)
                self._guarded(self._carry_out, action)
            if self.machine.state.health is not health:
                story.tell(self.machine.state.health)
            events.popleft()
        self._changed.set()

    def _guarded(self, step: Callable[[Any], Any], argument: Any) -> Any:
        """A fault of our own ends every call with that error, since none may ever end otherwise."""
        try:
            return step(argument)
        except Exception as cause:
            trace = traceback.format_exc().rstrip()
            for entry in list(self._open.values()):
                error = NbdistError(
                    "nbdist's supervisor failed, so the call was stopped. The ranks keep their "
                    f"variables. Please report this:\n{trace}"
                )
                error.__cause__ = cause
                self._release(entry.call, do.Outcome(entry.call.order, error=error))
                self._close(entry)
            if not isinstance(self._events[0], on.Faulted):
                self._events.append(on.Faulted(f"the supervisor raised {cause!r}"))

    # Actions out

    def _carry_out(self, action: do.Action) -> None:
        cluster = self._cluster
        match action:
            case do.Wake(at):
                if self._timer is not None:
                    self._timer.cancel()
                self._timer = asyncio.get_running_loop().call_at(at, self._ring, at)
            case do.Ask(ask, rank, request):
                self._start(self._relay(ask, rank, cluster.ask(rank, request)))
            case do.Tell(rank, request):
                cluster.tell(rank, request)
            case do.Kill(rank):
                cluster.kill(rank)
            case do.ForgetNames(rank):
                self._lost[rank] = self._on_death(rank)
            case do.Spawn(ask, rank, touched):
                self._start(self._relay(ask, rank, self._replace(rank, touched)))
            case do.CheckLinks():
                self._start(self._check_links())
            case do.Release(outcome):
                if entry := self._open.get(outcome.order.id):
                    self._release(entry.call, outcome)
            case _ if action.call in self._open:
                self._serve(self._open[action.call], action)

    def _serve(self, entry: _Open, action: do.Action) -> None:
        call, post = entry.call, self.switchboard.post
        match action:
            case do.Resume(_, ranks):
                self.switchboard.connect(ranks, call.console)
            case do.Begin(_, ranks, is_look):
                entry.is_look = is_look
                progress = functools.partial(self._show_transfer, call, time.monotonic())
                entry.courier = Courier(self._cluster, progress)
                self.switchboard.connect(ranks, call.console)
                if not call.may_start():
                    self.stop([call], on.Cause.UNWANTED)
            case do.Deliver(_, rank):
                self._attempt(self._deliver, entry, rank)
            case do.Run(_, rank):
                # With nothing to move it goes at once, unless a waiting event may yet stop it.
                others = (e for e in self._events if not isinstance(e, on.Handed))
                if not call.run_on(rank)[1] and len(list(others)) == 1:
                    self._ask_to_run(call, rank, ())
                else:
                    self._attempt(self._hand_and_run, entry, rank)
            case do.CancelTransfer(_, rank):
                entry.tasks[rank].cancel()
            case do.End():
                self._close(entry)
            case do.Say(_, text, urgent):
                post(call.console.error if urgent else call.console.note, text)
            case do.ShowStatus(_, text):
                post(call.console.status, text)
            case do.ShowPrompt(_, rank, prompt):
                self.switchboard.after_output(call.inbox.put, (rank, prompt))

    def _ring(self, at: float) -> None:
        self._feed(on.Tick(max(at, time.monotonic())))  # A timer may be a hair early.

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _release(self, call: Call, outcome: do.Outcome) -> None:
        entry = self._open.get(call.order.id)
        if entry is not None and not entry.released:
            entry.released = True
            if entry.courier is None:
                call.may_start()
        self.switchboard.after_output(call.release, outcome)

    def _close(self, entry: _Open) -> None:
        """An error's traceback may keep the call alive for long, but not its data."""
        del self._open[entry.call.order.id]
        entry.call.runs.clear()
        entry.call.deliveries.clear()
        if entry.courier is not None:
            entry.courier.finish()
        entry.call.on_end()

    def _show_transfer(self, call: Call, began: float, moved: int, total: int) -> None:
        if time.monotonic() - began > _SHOW_TRANSFER_SECONDS:
            self.switchboard.post(call.console.status, transfer_status(moved, total))

    def _attempt(
        self, work: Callable[[Call, Courier, int], Awaitable[None]], entry: _Open, rank: int
    ) -> None:
        async def attempt() -> None:
            assert entry.courier is not None
            try:
                await work(entry.call, entry.courier, rank)
            except Exception as error:
                self._feed(on.Finished(entry.call.order.id, rank, error))

        entry.tasks[rank] = self._start(attempt())

    async def _hand(
        self, call: Call, courier: Courier, rank: int, packages: Sequence[Package]
    ) -> tuple[Parcel, ...]:
        parcels = await courier.send(rank, packages)
        if call.order.id not in self._open:
            raise Gone("the call has ended")
        return parcels

    async def _deliver(self, call: Call, courier: Courier, rank: int) -> None:
        request, packages = call.deliveries.pop(rank)
        parcels = await self._hand(call, courier, rank, packages)
        answer = self._cluster.ask(rank, replace(request, parcels=parcels))
        self._feed(on.Handed(call.order.id, rank))
        receipt = await answer
        call.on_receipt(rank, receipt)
        self._feed(on.Delivered(call.order.id, rank, receipt))

    async def _hand_and_run(self, call: Call, courier: Courier, rank: int) -> None:
        self._ask_to_run(call, rank, await self._hand(call, courier, rank, call.run_on(rank)[1]))

    def _ask_to_run(self, call: Call, rank: int, parcels: tuple[Parcel, ...]) -> None:
        """With a callback, since a task for each rank is a tenth of an empty call."""
        entry = self._open[call.order.id]
        lends = self._cluster.hosts[self._cluster.members[rank].host].lends
        request = evolve(call.run_on(rank)[0], parcels=parcels, lends=lends, is_look=entry.is_look)
        answer = entry.tasks[rank] = self._cluster.ask(rank, request)
        answer.add_done_callback(functools.partial(self._on_answer, entry, rank))
        self._feed(on.Handed(call.order.id, rank))

    def _on_answer(self, entry: _Open, rank: int, answer: asyncio.Future[m.Done]) -> None:
        if answer.cancelled():
            return
        call = entry.call
        try:
            call.on_done(rank, done := answer.result())
            if done.value_follows:
                return self._attempt(functools.partial(self._take_value, done), entry, rank)
            if done.value is not None:
                call.values[rank] = done.value.keep()
        except Exception as error:
            return self._feed(on.Finished(call.order.id, rank, error))
        self._feed(on.Ran(call.order.id, rank, done))

    async def _take_value(self, done: m.Done, call: Call, courier: Courier, rank: int) -> None:
        """Only now does the machine hear of it, so that a cancelled transfer is still released."""
        assert done.value is not None
        self._feed(on.Ran(call.order.id, rank, done))
        call.values[rank] = await courier.receive(rank, done.value)
        self._feed(on.Finished(call.order.id, rank))

    async def _relay(self, ask: int, rank: int, answer: Awaitable[Any]) -> None:
        try:
            event = on.Answered(ask, rank, await answer)
        except Gone:  # The machine hears of the death.
            return
        except Exception as error:
            event = on.Answered(ask, rank, error=str(error).strip() or repr(error))
        self._feed(event)

    async def _replace(self, rank: int, touched: frozenset[str]) -> None:
        lost = self._lost[rank]
        await self._cluster.respawn(rank, replace(lost, names=lost.names | touched))

    async def _check_links(self) -> None:
        was_cut = bool(self.machine.state.cut)
        self._feed(on.LinksChecked(await find_cut(self._cluster, patient=not was_cut)))
