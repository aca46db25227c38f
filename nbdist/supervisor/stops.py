"""The stop button, interrupts and time limits."""

from __future__ import annotations

from nbdist.supervisor import actions as do
from nbdist.supervisor import report
from nbdist.supervisor.events import Cause
from nbdist.supervisor.repair import Repair
from nbdist.supervisor.state import CallState, Phase, State
from nbdist.supervisor.watch import Watch
from nbdist.wire import messages as m


class Stops:
    """A rank is replaced only by a person's stop that comes after a warning of just that."""

    def __init__(self, state: State, watch: Watch, repair: Repair) -> None:
        self._state = state
        self._watch = watch
        self._repair = repair

    def stop(self, ids: tuple[int, ...] | None, cause: Cause) -> None:
        state = self._state
        everything = [*state.queue, *state.active]
        calls = [call for call in everything if ids is None or call.id in ids]
        if cause is Cause.BUTTON and any(call.phase is not Phase.QUEUED for call in calls):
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
                queued = call.phase is Phase.QUEUED
                self._cancel([call] if queued else [*state.queue, *state.active])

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
        call.stops += 1
        call.stopping_since = state.now
        if call.phase is Phase.REPAIRING:  # The next call can wait for the repair.
            state.release(call)
        for rank in sorted(call.moving):
            state.do(do.CancelTransfer(call.id, rank))
        call.moving.clear()
        for rank in sorted(call.working):
            state.do(do.Tell(rank, m.Interrupt(call.order.stamp)))
        self._watch.look_soon()
