"""The stop button, interrupts and time limits."""

from __future__ import annotations

from nbdist.supervisor import actions as do
from nbdist.supervisor import report
from nbdist.supervisor.events import Cause
from nbdist.supervisor.holds import LANDING_SECONDS, Holds
from nbdist.supervisor.repair import Repair
from nbdist.supervisor.state import CallState, Phase, State
from nbdist.supervisor.watch import Watch
from nbdist.wire import messages as m


class Stops:
    """A rank is replaced only by a person's stop that comes after a warning of just that."""

    def __init__(self, state: State, watch: Watch, repair: Repair, holds: Holds) -> None:
        self._state = state
        self._watch = watch
        self._repair = repair
        self._holds = holds

    def stop(self, ids: tuple[int, ...] | None, cause: Cause) -> None:
        state = self._state
        everything = state.calls
        calls = [call for call in everything if ids is None or call.id in ids]
        if cause is Cause.BUTTON and any(map(self._takes_the_queue, calls)):
            self._cancel([call for call in everything if call not in calls])
        for call in calls:
            if cause in (Cause.BUTTON, Cause.COMMAND):
                self._replace_stuck(call)
                self._interrupt(call)
            else:
                call.timed_out |= cause is Cause.TIME_LIMIT
                self._cancel([call])
        if ids is None and (named := self._repair.named() - self._doomed()):
            self._kill(named)
            state.note(report.describe_replaced(named))

    def start_clock(self, call: CallState) -> None:
        if call.order.timeout:
            call.deadline = self._state.now + call.order.timeout
            self._state.wake_at(call.deadline)

    def tick(self) -> None:
        state = self._state
        for call in [*state.active, *state.queue]:
            if call.stops or call.phase is Phase.REPAIRING:
                continue
            if state.now < call.deadline:
                state.wake_at(call.deadline)
            else:
                call.timed_out = True
                self._cancel(state.calls if self._takes_the_queue(call) else [call])

    def land(self) -> None:
        """Interrupt a stopped job where it is, once no boundary can be expected."""
        state = self._state
        for job in [call for call in state.active if call.lands_by is not None]:
            deadline = self._holds.landing_deadline(job)
            if job.gathering is None or state.now >= deadline:
                self._cut(job)
            else:
                state.wake_at(deadline)

    def carry_on(self, job: CallState) -> None:
        """A job is back from its boundary, perhaps only to end there."""
        if job.must_end:
            self._cut(job)
        self._watch.look_soon()

    def _takes_the_queue(self, call: CallState) -> bool:
        """What is queued behind a call that has started usually builds on it, but not on a look."""
        return call.phase is not Phase.QUEUED and not call.order.now

    def _cancel(self, calls: list[CallState]) -> None:
        for call in calls:
            if not call.stops:
                self._interrupt(call)

    def _replace_stuck(self, call: CallState) -> None:
        held_up_by = self._repair.stalled if call.phase is Phase.QUEUED else call.working
        if call.killed and call.warned & held_up_by <= call.killed:  # Even a kill takes its time.
            self._state.release(call)
        if stuck := call.warned & held_up_by - call.killed:
            call.killed |= stuck
            self._kill(stuck)
            if call.released:
                self._state.note(report.describe_replaced(stuck))

    def _kill(self, ranks: set[int]) -> None:
        for rank in sorted(ranks):
            self._state.kill(rank)

    def _doomed(self) -> set[int]:
        return {number for number, rank in enumerate(self._state.ranks) if rank.doomed}

    def _interrupt(self, call: CallState) -> None:
        state = self._state
        runs = call.is_job and call.phase is Phase.RUNNING and not call.is_failing
        if call is state.aside:  # It ends when it has its ranks again.
            if call.stops:
                self._cancel(state.active)
            call.stops = 1
        elif runs and not call.stops and not call.moving:
            call.stops, call.lands_by = 1, state.now + LANDING_SECONDS
            self._watch.look_soon()
        else:
            call.stops += call.lands_by is None
            self._cut(call)

    def _cut(self, call: CallState) -> None:
        state = self._state
        call.stopping_since, call.lands_by = state.now, None
        call.held.clear()  # The interrupt ends a hold.
        if call.phase is Phase.REPAIRING:  # The next call can wait for the repair.
            state.release(call)
        for rank in sorted(call.moving):
            state.do(do.CancelTransfer(call.id, rank))
        call.moving.clear()
        for rank in sorted(call.working):
            state.do(do.Tell(rank, m.Interrupt(call.order.stamp)))
        self._watch.look_soon()
