"""Runs calls on the ranks in the order they came, and repairs the pool between them.

    submit -> queue -> deliver names -> run -> collect values -> recover -> release the caller
                                         ^
                            the watcher frees ranks that wait in vain

A call for given ranks has the pool to itself. Calls for any rank run side by side, one on each.
Everything here belongs to the IO loop.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace

from nbdist.cluster.cluster import Cluster
from nbdist.cluster.courier import Courier
from nbdist.cluster.link import Gone
from nbdist.cluster.members import State
from nbdist.devices.selection import name_ranks
from nbdist.errors import DeadlockError, NbdistError, RankDiedError, TransferError, interruption
from nbdist.output.console import Console
from nbdist.supervisor import deadlock, group_logs, report
from nbdist.supervisor.call import ANY_RANK, Call
from nbdist.supervisor.deadlock import Wait
from nbdist.supervisor.recovery import Recovery
from nbdist.supervisor.watcher import Watcher
from nbdist.wire import messages as m
from nbdist.wire.traffic import Snapshot

_SHOW_TRANSFER_SECONDS = 1.0
_STOP_SECONDS = 10


class Dropped(NbdistError):
    """The call never started, because a rank was replaced while it was queued."""


class _Stopped(Exception):
    """An interrupt came in the middle of a transfer."""


def transfer_status(moved: int, total: int) -> str | None:
    return f"moving data: {moved >> 20:,} of {total >> 20:,} MiB" if moved < total else None


class Supervisor:
    def __init__(self, cluster: Cluster, on_death: Callable[[int], m.MarkLost]) -> None:
        self.deaths = 0
        self.metrics: list[dict[str, float]] = []
        self.queue: deque[Call] = deque()
        self.active: list[Call] = []
        self.recovery = Recovery(cluster)
        self.watcher = Watcher(cluster, self.recovery, self.active)
        self._cluster = cluster
        self._on_death = on_death
        self._consoles: dict[int, Console] = {}  # Where each rank's output goes.
        self._logged: dict[int, int] = {}
        self._unreported: dict[int, m.Died] = {}
        self._recovering = False
        self._tasks: set[asyncio.Task[None]] = set()
        cluster.on_event = self._on_event
        cluster.on_broken = self._advance

    @property
    def waiting(self) -> dict[int, Wait]:
        members = self._cluster.members
        return {r: w for r, w in self.watcher.waiting.items() if members[r].state is State.WAITING}

    def submit(self, call: Call) -> None:
        if self.recovery.mesh.cut and not call.is_shared_out:  # The link may be back.
            self.recovery.groups_broken = True
        self.queue.append(call)
        self._advance()

    def _advance(self) -> None:
        while self.queue and self._cluster.broken:
            self._end(self.queue.popleft(), NbdistError(self._cluster.broken))
        if self._recovering or self._cluster.broken:
            return
        if self.recovery.needed:
            if not self.active:
                self._recovering = True
                self._spawn(self._recover(None))
            return
        while self.queue and (ranks := self._ranks_for(self.queue[0])):
            call = self.queue.popleft()
            if error := self._obstacle(call, ranks):
                self._end(call, error)
                continue
            call.ranks, call.busy, call.started = ranks, set(ranks), time.monotonic()
            self.active.append(call)
            self._spawn(self._carry_out(call))

    def _spawn(self, work: Awaitable[None]) -> None:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _ranks_for(self, call: Call) -> tuple[int, ...]:
        """Where the call can start now."""
        if not call.is_shared_out:
            return () if self.active else tuple(call.runs)
        if not all(other.is_shared_out for other in self.active):
            return ()
        taken = {rank for other in self.active for rank in other.ranks}
        allowed = call.allowed or self._cluster.living() or [0]
        return tuple(rank for rank in allowed if rank not in taken)[:1]

    def _obstacle(self, call: Call, ranks: tuple[int, ...]) -> BaseException | None:
        if not call.may_start():
            return interruption("the call was cancelled")
        members = self._cluster.members
        dead = {rank: death for rank in ranks if (death := members[rank].death)}
        if self._unreported and call.deaths_before == self.deaths:
            if not any(host.lost for host in self._cluster.hosts):
                dead |= self._unreported
            self._unreported = {}
        if dead:
            return RankDiedError(f"{report.describe_deaths(dead)}\n{report.NOT_RUN}", dead)
        if call.deaths_before != self.deaths:
            return Dropped(f"a rank died while this {call.noun} was queued, so it was not run")
        return None

    async def _carry_out(self, call: Call) -> None:
        def progress(moved: int, total: int) -> None:
            if call.interrupts:
                raise _Stopped
            if time.monotonic() - call.started > _SHOW_TRANSFER_SECONDS:
                call.console.status(transfer_status(moved, total))

        courier = Courier(self._cluster, progress)
        loop = asyncio.get_running_loop()
        timer = loop.call_later(call.timeout, self._time_out, call) if call.timeout else None
        self._consoles.update(dict.fromkeys(call.ranks, call.console))
        self.watcher.look_soon(0.2)
        try:
            if call.deliveries:
                await self._deliver(call, courier)
            if not (call.error or call.deaths or call.interrupts):
                await self._each(call, (self._run(call, rank, courier) for rank in call.ranks))
        finally:
            call.busy.clear()
            courier.finish()
            if timer is not None:
                timer.cancel()
            self._assess(call)
        if self.recovery.needed and not call.is_shared_out and not self._cluster.broken:
            self._recovering = True
            await self._recover(call)
        self.active.remove(call)
        self._end(call, NbdistError(self._cluster.broken) if self._cluster.broken else None)
        self._advance()

    async def _each(self, call: Call, work: Iterable[Awaitable[None]]) -> None:
        for outcome in await asyncio.gather(*work, return_exceptions=True):
            if isinstance(outcome, Exception) and not isinstance(outcome, (Gone, _Stopped)):
                call.error = call.error or outcome

    async def _deliver(self, call: Call, courier: Courier) -> None:
        refusals: dict[str, list[int]] = {}

        async def deliver(rank: int) -> None:
            request, packages = call.deliveries.pop(rank)
            try:
                parcels = await courier.send(rank, packages)
                receipt = await self._cluster.ask(rank, replace(request, parcels=parcels))
            finally:
                call.busy.discard(rank)
            for note in receipt.notes:
                call.console.receive(rank, m.Note(note))
            if receipt.refusal:
                refusals.setdefault(receipt.refusal, []).append(rank)
            else:
                call.on_receipt(rank, receipt)

        call.busy = set(call.deliveries)
        await self._each(call, map(deliver, list(call.deliveries)))
        if refusals:
            lines = (f"on {name_ranks(ranks)}, {text}" for text, ranks in refusals.items())
            call.error = TransferError("\n".join(lines))

    async def _run(self, call: Call, rank: int, courier: Courier) -> None:
        request, packages = call.runs[ANY_RANK if call.is_shared_out else rank]
        member = self._cluster.members[rank]
        call.busy.add(rank)
        try:
            lends = self._cluster.hosts[member.host].lends
            request = replace(request, parcels=await courier.send(rank, packages), lends=lends)
            if call.interrupts:
                return
            call.executing.add(rank)
            if member.state is not State.DEAD:
                member.state = State.RUNNING
            done = await self._cluster.ask(rank, request)
        finally:
            call.executing.discard(rank)
            call.busy.discard(rank)
        call.results[rank], member.traffic = done, done.traffic
        call.on_done(rank, done)
        if member.state is not State.DEAD:
            failed = done.failure and rank in report.causes(call)
            member.state = State.FAILED if failed else State.IDLE
        if call.executing:
            self.watcher.look_soon()
        if done.value is not None:
            call.values[rank] = await courier.receive(rank, done.value)

    def _assess(self, call: Call) -> None:
        """Decide what the end of this call leaves to repair."""
        failures = {rank: done.failure for rank, done in call.results.items() if done.failure}
        recovery = self.recovery
        recovery.ruined.update(rank for rank, failure in failures.items() if failure.ruined)
        recovery.groups_broken |= any(failure.from_peer for failure in failures.values())
        if not call.is_shared_out:
            recovery.failed |= bool(failures)
            recovery.pass_cut_short |= any(failure.in_a_pass for failure in failures.values())
        ended = {r: Snapshot(d.traffic, d.operations) for r, d in call.results.items()}
        if not (recovery.groups_broken or failures) and (text := deadlock.mixed_up(ended)):
            recovery.groups_broken = True
            call.error = call.error or DeadlockError(text, call.ranks)
        lost = any(host.lost for host in self._cluster.hosts)
        if not recovery.groups_broken and not lost and (leftovers := recovery.leftovers()):
            recovery.groups_broken = True
            if not failures:
                absent = set().union(*leftovers.values())
                call.console.note(
                    f"{name_ranks(leftovers)} started a collective, message or new_group that "
                    f"{name_ranks(absent)} never matched. It was cancelled, so that it cannot "
                    "pair with a later one"
                )

    async def _recover(self, call: Call | None) -> None:
        if call is not None and (call.deaths or self.recovery.ruined):
            call.console.status(f"replacing {name_ranks({*call.deaths, *self.recovery.ruined})}")
        try:
            await self.recovery.run(call.console.note if call else lambda text: None)
        finally:
            self._recovering = False
        if call is None:
            self._advance()

    def _end(self, call: Call, error: BaseException | None) -> None:
        call.error = call.error or error
        call.ended = True
        call.settled.set()
        call.release()

    def interrupt(self, call: Call | None = None) -> None:
        """Stop one call, or else everything that runs or is queued."""
        for queued in [c for c in self.queue if call in (None, c)]:
            self.queue.remove(queued)
            self._end(queued, interruption(f"the {queued.noun} was dropped before it started"))
        for running in [c for c in self.active if call in (None, c)]:
            self._stop(running)

    async def interrupt_and_wait(self) -> None:
        stopping = list(self.active)
        self.interrupt()
        for call in stopping:
            call.settled.clear()
        for call in stopping:
            with contextlib.suppress(asyncio.TimeoutError):  # It may catch the interrupt.
                await asyncio.wait_for(call.settled.wait(), _STOP_SECONDS)

    def _stop(self, call: Call) -> None:
        call.interrupts += 1
        if not call.busy:  # Only the repair is left, and the next call can wait for that.
            call.release()
        for rank in call.stuck & call.busy - call.killed:
            call.killed.add(rank)
            self._cluster.ask_keeper(self._cluster.members[rank].host, m.Kill(rank))
        call.stopping_since = time.monotonic()
        for rank in call.executing:
            self._cluster.tell(rank, m.Interrupt(call.stamp))
        self.watcher.look_soon()

    def _time_out(self, call: Call) -> None:
        if not call.interrupts:
            call.timed_out = True
            self.interrupt()

    def _on_event(self, rank: int, event: m.Event) -> None:
        call = next((call for call in self.active if rank in call.ranks), None)
        if isinstance(event, m.Died):
            self._bury(rank, event, call)
        elif isinstance(event, m.Prompt):
            if call is None or call.released or call.is_shared_out:  # Nobody may be reading a map.
                self._cluster.tell(rank, m.Answer(None))
            else:
                call.inbox.put((rank, event))
        elif not isinstance(event, (m.Reply, m.Hello)):
            if isinstance(event, m.Logged):
                self._logged[rank] = count = self._logged.get(rank, -1) + 1
                step = count if event.step is None else event.step
                self.metrics.append({"rank": rank, "step": step, **event.values})
            if console := self._consoles.get(rank):
                if isinstance(event, m.Printed):
                    event = self._without_group_logs(rank, event, console)
                console.receive(rank, event)

    def _without_group_logs(self, rank: int, printed: m.Printed, console: Console) -> m.Printed:
        """NCCL tells of a death before we do. Its logs are shown only if none turns up."""
        if not (self.recovery.groups_broken or group_logs.has_nccl_error(printed.text)):
            return printed
        rest, logs = group_logs.split_off(printed.text)
        deaths = self.deaths

        def show_if_unexplained() -> None:
            if self.deaths == deaths:
                console.receive(rank, m.Printed(printed.stream, logs))

        if not self.recovery.groups_broken:
            loop = asyncio.get_running_loop()
            loop.call_later(group_logs.DEATH_NOTICE_SECONDS, show_if_unexplained)
        return m.Printed(printed.stream, rest)

    def _bury(self, rank: int, death: m.Died, call: Call | None) -> None:
        self.recovery.groups_broken = True
        self.recovery.lost_names[rank] = self._on_death(rank)
        self.deaths += 1  # Last, so that a plan that sees this count also sees the empty rank.
        if rank in self.recovery.ruined:  # We ended it, and the call's error says why.
            return
        (call.deaths if call and not call.released else self._unreported)[rank] = death
        if call is not None and rank in call.killed:
            self._unreported.pop(rank, None)
        self.watcher.look_soon()
        self._advance()
