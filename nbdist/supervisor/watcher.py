"""While calls run, asks the ranks where they are, and frees those that wait in vain."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Collection, Mapping

from nbdist.cluster.cluster import Cluster
from nbdist.cluster.members import State
from nbdist.devices.selection import name_ranks
from nbdist.errors import NbdistError
from nbdist.supervisor import deadlock, report
from nbdist.supervisor.call import Call
from nbdist.supervisor.deadlock import Wait
from nbdist.supervisor.places import place
from nbdist.supervisor.recovery import Recovery
from nbdist.wire import messages as m
from nbdist.wire.traffic import Snapshot

_CALM_SECONDS = 0.4  # Between looks, while nothing is suspicious.
_CALMEST_SECONDS = 1.0  # A rank that ends or fails brings a look at once anyway.
_ALERT_SECONDS = 0.08
_ANSWER_SECONDS = 0.3
_STILL_SECONDS = 0.15  # How long nothing must move before waiting ranks are freed.
_BUSY_STILL_SECONDS = 5.0  # The same for a cycle of waits among ranks that use the CPU.
_QUIET_CORES = 0.1
_SUSPECT_LINKS_SECONDS = 2.0
_TELL_WAITS_SECONDS = 5.0
_TELL_FAILURE_SECONDS = 0.3
_TELL_STUCK_SECONDS = 2.0


class Watcher:
    def __init__(self, cluster: Cluster, recovery: Recovery, active: Collection[Call]) -> None:
        self.waiting: dict[int, Wait] = {}
        self._cluster = cluster
        self._recovery = recovery
        self._active = active
        self._probes: dict[int, asyncio.Future[Snapshot]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._look: asyncio.Task[None] | None = None
        self._still: tuple[object, float, Mapping[int, Snapshot]] = (None, 0.0, {})
        self._waits_since: tuple[object, float] = (None, 0.0)
        self._failing_since: dict[Call, float] = {}

    def look_soon(self, seconds: float = _ALERT_SECONDS) -> None:
        loop = asyncio.get_running_loop()
        if self._timer is None or self._timer.when() > loop.time() + seconds:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = loop.call_later(seconds, self._start_look)

    def _start_look(self) -> None:
        self._timer = None
        if self._look is None or self._look.done():
            self._look = asyncio.create_task(self._keep_looking())

    async def snapshots(self, patience: float = _ANSWER_SECONDS) -> dict[int, Snapshot]:
        """Of the ranks that answer in time. One that holds the GIL is not asked again meanwhile."""
        for rank in self._cluster.living():
            if rank not in self._probes or self._probes[rank].done():
                self._probes[rank] = self._cluster.ask(rank, m.Probe())
        probes = {rank: self._probes[rank] for rank in self._cluster.living()}
        if probes:
            await asyncio.wait(probes.values(), timeout=patience)
        return {r: p.result() for r, p in probes.items() if p.done() and not p.exception()}

    async def _keep_looking(self) -> None:
        alert = False
        try:
            before = self._executing()
            snapshots = await self.snapshots() if any(c.busy for c in self._active) else {}
            # A rank that started or ended meanwhile may have been seen in either state.
            alert = self._judge(before, snapshots) if before == self._executing() else True
        finally:
            if self._active:
                # Each look takes the ranks' GIL, so a long call gets fewer.
                age = time.monotonic() - max(call.started for call in self._active)
                calm = min(max(_CALM_SECONDS, age), _CALMEST_SECONDS)
                self.look_soon(_ALERT_SECONDS if alert else calm)

    def _executing(self) -> dict[int, Call]:
        return {rank: call for call in self._active for rank in call.executing}

    def _judge(self, running: dict[int, Call], snapshots: dict[int, Snapshot]) -> bool:
        """Returns whether to look again soon."""
        now = time.monotonic()
        picture = [
            (rank, id(running.get(rank)), s.position, s.traffic) for rank, s in snapshots.items()
        ]
        if picture != self._still[0]:
            self._still = picture, now, snapshots
        still_for = now - self._still[1]
        # A silent rank's counts are unknown; taking none makes its peers wait for it.
        waits = deadlock.waits(snapshots, running) if self._recovery.sees_whole_group else {}
        self._show_waits(waits, running, now)
        settled = snapshots.keys() >= set(self._cluster.living())
        settled = settled and not any(call.busy - call.executing for call in self._active)
        hopeless = bool(waits) and settled and waits.keys() == running.keys()
        if hopeless and still_for >= self._patience(waits, snapshots, still_for):
            self._free(waits, running)
        elif still_for >= _SUSPECT_LINKS_SECONDS and len(self._cluster.hosts) > 1:
            self._suspect_links(waits, snapshots, running)
        for call in list(self._active):
            self._show_failures(call, now)
            if call.stopping_since is not None:
                self._hurry(call, waits, snapshots, now - call.stopping_since, still_for)
        stopping = any(c.stopping_since is not None and not c.stuck for c in self._active)
        return hopeless or stopping

    def _patience(self, waits: dict[int, Wait], now: dict[int, Snapshot], seconds: float) -> float:
        if any(wait.mismatch or wait.peers - waits.keys() for wait in waits.values()):
            return _STILL_SECONDS
        # Each waits for another. With asynchronous calls, one may really be computing or receiving.
        used = max(now[rank].cpu_seconds - self._still[2][rank].cpu_seconds for rank in waits)
        return 2 * _STILL_SECONDS if used <= _QUIET_CORES * seconds else _BUSY_STILL_SECONDS

    def _suspect_links(
        self, waits: dict[int, Wait], snapshots: dict[int, Snapshot], running: dict[int, Call]
    ) -> None:
        """A collective that every rank has started may be slow, or have no way across."""
        held = {
            rank: waits.get(rank) or Wait(s.blocked_in or "a collective", frozenset())
            for rank, s in snapshots.items()
            if rank in running and s.blocked_in is not None
            if s.blocked_in or rank in waits or not all(op.finished for op in s.operations)
        }
        mesh = self._recovery.mesh
        if held and mesh.cut:
            for rank in held:
                running[rank].error = NbdistError(f"{mesh.cut}; {name_ranks(held)} waited in vain")
            self._free(held, running)
        elif held:
            mesh.check()

    def _free(self, waits: Mapping[int, Wait], running: Mapping[int, Call]) -> None:
        """The interrupt comes first: an aborted NCCL collective returns garbage, not an error."""
        fresh = {rank: wait for rank, wait in waits.items() if rank not in running[rank].freed}
        for rank, wait in fresh.items():
            call = running[rank]
            call.freed[rank] = wait
            call.stopping_since = call.stopping_since or time.monotonic()
            self._cluster.tell(rank, m.Interrupt(call.stamp))
        if fresh:
            self._recovery.groups_broken = True
            self._recovery.abort_groups()

    def _hurry(
        self,
        call: Call,
        waits: dict[int, Wait],
        snapshots: dict[int, Snapshot],
        late: float,
        still_for: float,
    ) -> None:
        """After an interrupt: free the ranks that it cannot reach, and say who does not stop."""
        deaf = {r for r in call.busy if r not in snapshots or snapshots[r].interrupt_pending}
        deaf |= call.busy - call.executing
        if still_for >= _STILL_SECONDS:
            held = {rank: waits[rank] for rank in deaf & waits.keys()}
            for rank in deaf & call.executing & snapshots.keys() - waits.keys():
                if still_for > 1:  # It may wait where we cannot tell, as in the store.
                    held[rank] = Wait(snapshots[rank].blocked_in or "native code", frozenset())
            self._free(held, dict.fromkeys(held, call))
        stuck = (call.busy if call.interrupts > 1 else deaf) - call.stuck - call.killed
        if (
            stuck
            and min(late, still_for if stuck <= deaf & snapshots.keys() else late)
            > _TELL_STUCK_SECONDS
        ):
            call.stuck |= stuck
            places = {place(snapshots[rank].stack) for rank in stuck & snapshots.keys()} - {""}
            why = "is stuck in native code" if stuck <= deaf else "keeps catching the interrupt"
            call.console.error(
                f"{name_ranks(stuck)} {why}{f' ({places.pop()})' if places else ''} and has not "
                "stopped. Wait for it, or interrupt again to replace it, which loses its variables."
            )
            call.settled.set()
            if call.timed_out:  # Nobody may be there to decide.
                call.release()

    def _show_waits(self, waits: dict[int, Wait], running: dict[int, Call], now: float) -> None:
        for rank in running:
            member = self._cluster.members[rank]
            if member.state in (State.RUNNING, State.WAITING):
                member.state = State.WAITING if rank in waits else State.RUNNING
        had_waits, self.waiting = bool(self.waiting), waits
        seen = (waits, [self._still[2][rank].traffic for rank in waits])
        if seen != self._waits_since[0]:
            self._waits_since = seen, now
        seconds = now - self._waits_since[1]
        for call in {running[rank] for rank in running if waits or had_waits}:
            slow = {peer for wait in waits.values() for peer in wait.peers} - waits.keys()
            slow = slow & running.keys() or slow
            if seconds > _TELL_WAITS_SECONDS and slow and call.stopping_since is None:
                operation = next(iter(waits.values())).operation
                call.console.status(
                    f"{name_ranks(waits)} waiting in {operation} for {name_ranks(slow)}, "
                    f"{seconds:.0f} s"
                )
            elif not call.is_shared_out:
                call.console.status(None)

    def _show_failures(self, call: Call, now: float) -> None:
        """A rank that is still working is left alone, but the user need not wait to hear why."""
        self._failing_since = {c: t for c, t in self._failing_since.items() if c in self._active}
        failures = {
            r: f for r, f in report.causes(call).items() if r not in call.shown and not f.from_peer
        }
        deaths = {r: d for r, d in call.deaths.items() if r not in call.shown | call.killed}
        working = call.executing - self.waiting.keys()
        if not (failures or deaths) or not working or call.stopping_since is not None:
            return
        if now - self._failing_since.setdefault(call, now) < _TELL_FAILURE_SECONDS:
            self.look_soon(_TELL_FAILURE_SECONDS / 3)
            return
        call.shown |= failures.keys() | deaths.keys()
        texts = [report.describe_deaths(deaths), report.describe_failures(failures)]
        texts.append(
            f"Still working, until the next collective or an interrupt: {name_ranks(working)}."
        )
        call.console.error("\n".join(filter(None, texts)))
