"""While calls run, asks the ranks where they are, and frees those that wait in vain."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from nbdist.devices.selection import name_ranks
from nbdist.errors import NbdistError
from nbdist.supervisor import actions as do
from nbdist.supervisor import deadlock, report
from nbdist.supervisor.deadlock import Wait
from nbdist.supervisor.holds import Holds
from nbdist.supervisor.places import place
from nbdist.supervisor.state import CallState, Damage, Phase, State, Status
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
_TELL_LANDING_SECONDS = 0.5
_TELL_GATHERING_SECONDS = 3.0

Running = Mapping[int, CallState]
Snapshots = Mapping[int, Snapshot]


@dataclass
class _Look:
    """One round of probes."""

    ends: float
    running: Running
    snapshots: dict[int, Snapshot] = field(default_factory=dict)


class Watch:
    def __init__(self, state: State, holds: Holds) -> None:
        self._state = state
        self._holds = holds
        self._next_look = math.inf
        self._look: _Look | None = None
        self._still: tuple[object, float, Snapshots] = (None, 0.0, {})
        self._waits_since: tuple[object, float] = (None, 0.0)

    def look_soon(self, seconds: float = _ALERT_SECONDS) -> None:
        self._next_look = min(self._next_look, self._state.now + seconds)
        if self._look is None:
            self._state.wake_at(self._next_look)

    def call_began(self, seconds: float) -> None:
        """A look that the call before it wanted is not taken."""
        self._next_look = self._next_look if self._state.active[1:] else math.inf
        self.look_soon(seconds)

    def tick(self) -> None:
        state = self._state
        if self._look is not None and state.now >= self._look.ends:
            self._end_look(self._look)
        elif self._look is None and state.now >= self._next_look:
            self._next_look = math.inf
            if any(call.busy for call in state.active):
                self._look = _Look(state.now + _ANSWER_SECONDS, self._running())
                state.probe(m.Probe())
        state.wake_at(self._next_look if self._look is None else self._look.ends)

    def hear(self, rank: int, snapshot: Snapshot) -> None:
        if self._look is not None:
            self._look.snapshots[rank] = snapshot
            if self._look.snapshots.keys() >= set(self._state.living()):
                self._end_look(self._look)

    def _end_look(self, look: _Look) -> None:
        state, self._look = self._state, None
        living = state.living()
        snapshots = {rank: look.snapshots[rank] for rank in living if rank in look.snapshots}
        # A rank that started or ended meanwhile may have been seen in either state.
        alert = look.running != self._running() or self._judge(look.running, snapshots)
        # Each look takes the ranks' GIL, so a long call gets fewer.
        age = state.now - max((call.started for call in state.active), default=state.now)
        self.look_soon(_ALERT_SECONDS if alert else min(max(_CALM_SECONDS, age), _CALMEST_SECONDS))

    def _running(self) -> dict[int, CallState]:
        calls = [call for call in self._state.active if call.phase is Phase.RUNNING]
        return {rank: call for call in calls for rank in sorted(call.working - call.held.keys())}

    def _judge(self, running: Running, snapshots: dict[int, Snapshot]) -> bool:
        """Returns whether to look again soon."""
        state = self._state
        calls = [call for call in state.active if call.busy]
        busy = set().union(*(call.busy for call in calls))
        for rank in sorted(state.silent() - busy):  # It is where its last call left it.
            snapshots.setdefault(rank, Snapshot(state.ranks[rank].traffic))
        held = {rank: at for call in calls for rank, at in call.held.items()}
        snapshots |= {rank: Snapshot(at.traffic) for rank, at in held.items()}
        picture = {
            r: (r in running and running[r].id, seen.position, deadlock.progress(r, snapshots))
            for r, seen in snapshots.items()
        }
        if picture != self._still[0]:
            self._still = picture, state.now, snapshots
        still_for = state.now - self._still[1]
        # A silent rank's counts are unknown; taking none makes its peers wait for it.
        waits = deadlock.waits(snapshots, running) if state.sees_whole_group else {}
        settled = snapshots.keys() >= set(state.living()) and busy == running.keys() | held.keys()
        hopeless = bool(waits) and settled and waits.keys() == running.keys()
        if hopeless and still_for >= self._patience(waits, snapshots, still_for):
            if held:
                self._holds.let_pass(calls[0], {p for wait in waits.values() for p in wait.peers})
            else:
                self._free(waits, running)
        elif still_for >= _SUSPECT_LINKS_SECONDS and state.hosts > 1:
            self._suspect_links(waits, snapshots, running)
        waited = self._record_waits(waits, running)
        for call in calls:
            self._show_failures(call, waits)
            if call.stopping_since is not None:
                self._hurry(call, waits, snapshots, state.now - call.stopping_since, still_for)
            unheld = self._describe_gathering(call, snapshots)
            state.show_status(call, unheld * call.paused or self._status(call, waits, waited))
            for look in (queued for queued in state.queue if queued.order.now and unheld):
                state.show_status(look, unheld)
        stopping = any(c.stopping_since is not None and not c.warned for c in calls)
        return hopeless or stopping or bool(held and waits)

    def _describe_gathering(self, job: CallState, snapshots: Snapshots) -> str:
        if not job.gathering or self._state.now - job.gathering.since < _TELL_GATHERING_SECONDS:
            return ""
        alike: dict[str, list[int]] = {}
        for rank in sorted(job.working - job.held.keys()):
            where = place(snapshots[rank].stack) if rank in snapshots else ""
            alike.setdefault(where or "an unknown line", []).append(rank)
        places = "; ".join(f"{name_ranks(ranks)} at {where}" for where, ranks in alike.items())
        return (
            f"waiting for the end of a training step: {places}. In a loop with no optimizer, "
            "nbdist.pause_point() marks one"
        )

    def _patience(self, waits: dict[int, Wait], now: Snapshots, seconds: float) -> float:
        if any(wait.mismatch or wait.peers - waits.keys() for wait in waits.values()):
            return _STILL_SECONDS
        # Each waits for another. With asynchronous calls, one may really be computing or receiving.
        used = max(now[rank].cpu_seconds - self._still[2][rank].cpu_seconds for rank in waits)
        return 2 * _STILL_SECONDS if used <= _QUIET_CORES * seconds else _BUSY_STILL_SECONDS

    def _suspect_links(
        self, waits: dict[int, Wait], snapshots: Snapshots, running: Running
    ) -> None:
        """A collective that every rank has started may be slow, or have no way across."""
        held = {
            rank: waits.get(rank) or Wait(s.blocked_in or "a collective", frozenset())
            for rank, s in snapshots.items()
            if rank in running and s.blocked_in is not None
            if s.blocked_in or rank in waits or not all(op.finished for op in s.operations)
        }
        if held and (cut := self._state.cut):
            for rank in held:
                running[rank].error = NbdistError(f"{cut}; {name_ranks(held)} waited in vain")
            self._free(held, running)
        elif held:
            self._state.check_links()

    def _free(self, waits: Mapping[int, Wait], running: Running) -> None:
        """The interrupt comes first: an aborted NCCL collective returns garbage, not an error."""
        state = self._state
        fresh = {rank: wait for rank, wait in waits.items() if rank not in running[rank].freed}
        for rank, wait in fresh.items():
            call = running[rank]
            call.freed[rank] = wait
            if call.stopping_since is None:
                call.stopping_since = state.now
            state.do(do.Tell(rank, m.Interrupt(call.order.stamp)))
        if fresh:
            state.harm(Damage.GROUPS)
            state.abort_groups()

    def _hurry(
        self,
        call: CallState,
        waits: dict[int, Wait],
        snapshots: Snapshots,
        late: float,
        still_for: float,
    ) -> None:
        """After an interrupt: free the ranks that it cannot reach, and say who does not stop."""
        deaf = {r for r in call.working if r not in snapshots or snapshots[r].interrupt_pending}
        if still_for >= _STILL_SECONDS and call.phase is Phase.RUNNING:
            held = {rank: waits[rank] for rank in deaf & waits.keys()}
            for rank in deaf & snapshots.keys() - waits.keys():
                if still_for > 1:  # It may wait where we cannot tell, as in the store.
                    held[rank] = Wait(snapshots[rank].blocked_in or "native code", frozenset())
            self._free(held, dict.fromkeys(held, call))
        stuck = (call.working if call.stops > 1 else deaf) - call.warned
        if stuck <= deaf & snapshots.keys():  # Native code that moves on is only slow.
            late = min(late, still_for)
        if stuck and late > _TELL_STUCK_SECONDS:
            call.warned |= stuck
            places = {place(snapshots[rank].stack) for rank in stuck & snapshots.keys()} - {""}
            why = "is stuck in native code" if stuck <= deaf else "keeps catching the interrupt"
            text = (
                f"{name_ranks(stuck)} {why}{f' ({min(places)})' if places else ''} and has not "
                "stopped. Wait for it, or interrupt again to replace it, which loses its variables."
            )
            self._state.do(do.Say(call.id, text, urgent=True))
        if call.timed_out and call.warned & call.working:  # Nobody may be there to decide.
            self._state.release(call)

    def _record_waits(self, waits: dict[int, Wait], running: Running) -> float:
        """Returns how long these waits have lasted."""
        state = self._state
        for number in running:
            rank = state.ranks[number]
            rank.wait = waits.get(number)
            rank.status = Status.WAITING if rank.wait else Status.RUNNING
        seen = (waits, [deadlock.progress(rank, self._still[2]) for rank in waits])
        if seen != self._waits_since[0]:
            self._waits_since = seen, state.now
        return state.now - self._waits_since[1]

    def _status(self, call: CallState, waits: dict[int, Wait], waited: float) -> str:
        """What the call waits for, once that is no longer plain to see."""
        state, lines = self._state, []
        slow = {peer for wait in waits.values() for peer in wait.peers} - waits.keys()
        slow = slow & call.working or slow
        if call.lands_by is not None and call.gathering is not None:
            if state.now - call.gathering.since > _TELL_LANDING_SECONDS:
                lines.append("stopping at the end of this step; interrupt again to stop at once")
        elif call.stopping_since is not None:
            if state.now - call.stopping_since > _TELL_STUCK_SECONDS and call.working:
                lines.append(f"stopping: waiting for {name_ranks(call.working)}")
        elif waited > _TELL_WAITS_SECONDS and slow:
            operation = next(iter(waits.values())).operation
            lines.append(
                f"{name_ranks(waits)} waiting in {operation} for {name_ranks(slow)}, {waited:.0f} s"
            )
        if silent := state.silent() & call.busy:
            lines.append(report.describe_silence(silent))
        return "; ".join(lines)

    def _show_failures(self, call: CallState, waits: dict[int, Wait]) -> None:
        """A rank that is still working is left alone, but the user need not wait to hear why."""
        state = self._state
        causes = report.causes(call.outcome())
        failures = {r: f for r, f in causes.items() if r not in call.shown and not f.from_peer}
        deaths = {r: death for r, death in call.deaths.items() if r not in call.shown}
        working = call.working - waits.keys()
        if not (failures or deaths) or not working or call.stopping_since is not None:
            return
        if call.failing_since is None:
            call.failing_since = state.now
        if state.now - call.failing_since < _TELL_FAILURE_SECONDS:
            self.look_soon(_TELL_FAILURE_SECONDS / 3)
            return
        call.shown |= failures.keys() | deaths.keys()
        texts = [report.describe_deaths(deaths), report.describe_failures(failures)]
        texts.append(
            f"Still working, until the next collective or an interrupt: {name_ranks(working)}."
        )
        state.do(do.Say(call.id, "\n".join(filter(None, texts)), urgent=True))
