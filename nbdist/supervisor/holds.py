"""Brings a job's ranks to one step boundary, sets the job aside there, and lets it go on.

Asked to hold, each rank answers with its count of steps, and all run past the highest. Counts can
mislead, as ranks may step at different rates, so what they have sent each other has the last word.
While a job is set aside the pool is as if idle: looks run, fail and are repaired like any call.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from nbdist.devices.selection import name_ranks
from nbdist.supervisor import actions as do
from nbdist.supervisor import deadlock
from nbdist.supervisor.state import CallState, Damage, Gathering, Health, Phase, State, Status
from nbdist.wire import messages as m

_CATCH_UP_SECONDS = 2.0  # Ranks that share no collective may be thousands of steps apart.
_ANSWER_SECONDS = 1.0
LANDING_SECONDS = 5.0


class Holds:
    def __init__(self, state: State) -> None:
        self._state = state

    # What happens

    def pause(self, number: int | None, paused: bool) -> None:
        for call in self._state.calls:
            if call.is_job and (
                call.phase is not Phase.QUEUED if number is None else number == call.id
            ):
                call.paused = paused

    def hear_pace(self, ask: int, pace: m.Pace) -> None:
        for job in self._state.active:
            if (gathering := job.gathering) and ask in gathering.asks:
                gathering.paces[gathering.asks.pop(ask)] = pace

    def hear_held(self, rank: int, held: m.Held) -> None:
        job = next((c for c in self._state.active if c.order.stamp == held.stamp), None)
        if job is not None and job.gathering is not None and rank in job.working:
            job.held[rank] = held
        else:
            self._state.do(do.Tell(rank, m.GoOn(held.number)))

    def let_pass(self, job: CallState, awaited: Collection[int]) -> None:
        """The other ranks cannot reach a boundary while these stand at theirs."""
        self._stop_counting(job)
        self._go_on(job, job.held.keys() & set(awaited) or set(job.held))

    # Bringing the ranks together

    def gather(self) -> None:
        for job in [call for call in self._state.active if call.is_job]:
            if not self._is_wanted(job):
                self._release(job)
            elif job.gathering is None:
                self._ask(job)
            else:
                self._align(job, job.gathering)

    def _is_wanted(self, job: CallState) -> bool:
        looks = [call for call in self._state.queue if call.order.now and not call.stops]
        if not (looks or job.paused or job.lands_by is not None):
            return False
        return job.phase is Phase.RUNNING and bool(job.working) and not job.is_failing

    def _ask(self, job: CallState) -> None:
        request = m.Hold(job.order.stamp, 0)
        asks = {self._state.inquire(rank, request): rank for rank in sorted(job.busy)}
        job.gathering = Gathering(self._state.now, asks, least=0 if job.order.solo else None)

    def _align(self, job: CallState, gathering: Gathering) -> None:
        state = self._state
        if gathering.least is None and not job.busy.intersection(gathering.asks.values()):
            self._aim(job, max((pace.steps for pace in gathering.paces.values()), default=0) + 1)
        counts = {held.steps for held in job.held.values()}
        all_held = job.held.keys() == job.busy
        if gathering.least and counts and not (all_held and len(counts) == 1):
            if max(counts) > gathering.least:
                self._aim(job, max(counts))
            if max(counts) == gathering.least and gathering.counts_until == math.inf:
                gathering.counts_until = state.now + _CATCH_UP_SECONDS
            if state.now < gathering.counts_until:
                state.wake_at(gathering.counts_until)
                self._go_on(job, {r for r, h in job.held.items() if h.steps < gathering.least})
            else:
                self._stop_counting(job)
        if job.held.keys() == job.busy and (gathering.least is not None or len(counts) == 1):
            traffic = {rank: held.traffic for rank, held in job.held.items()}
            finished = {rank: done.traffic for rank, done in job.results.items()}
            behind = deadlock.behind(traffic | finished) & traffic.keys()
            if behind and not job.order.solo:
                self._stop_counting(job)
                self._go_on(job, behind)
            else:
                self._set_aside(job)

    def _aim(self, job: CallState, least: int | None) -> None:
        assert job.gathering is not None
        job.gathering.least = least
        for rank in sorted(job.busy):
            self._state.do(do.Tell(rank, m.Hold(job.order.stamp, least)))

    def _stop_counting(self, job: CallState) -> None:
        if job.gathering is not None and job.gathering.least != 0:
            self._aim(job, 0)

    def _go_on(self, job: CallState, ranks: Collection[int]) -> None:
        for rank in sorted(ranks):
            self._state.do(do.Tell(rank, m.GoOn(job.held.pop(rank).number)))

    def _release(self, job: CallState) -> None:
        if job.gathering is not None:
            self._aim(job, None)
            self._go_on(job, set(job.held))
            job.gathering = None

    def landing_deadline(self, job: CallState) -> float:
        """Until when a stop waits for a boundary. One that is not coming is not waited for."""
        assert job.lands_by is not None
        gathering = job.gathering
        if gathering is None or job.held:
            return job.lands_by
        if job.busy.intersection(gathering.asks.values()):
            return min(job.lands_by, gathering.since + _ANSWER_SECONDS)
        soon = [
            pace.overdue_in for pace in gathering.paces.values() if pace.due_in < LANDING_SECONDS
        ]
        return min(job.lands_by, gathering.since + max(soon, default=0))

    # While it is set aside

    def _set_aside(self, job: CallState) -> None:
        state = self._state
        state.active.remove(job)
        state.aside, state.aside_since = job, state.now
        for number, held in job.held.items():
            rank = state.ranks[number]
            rank.status, rank.traffic, rank.wait = Status.IDLE, held.traffic, None
        job.in_flight = state.leftovers()

    def describe_spread(self) -> str:
        job = self._state.aside
        held = job.held if job and not job.order.solo else {}
        alike: dict[int, list[int]] = {}
        for rank in sorted(held):
            alike.setdefault(held[rank].steps, []).append(rank)
        places = "; ".join(f"{name_ranks(ranks)} after {steps}" for steps, ranks in alike.items())
        return f"the ranks have taken different numbers of steps: {places}" * (len(alike) > 1)

    def damage_of(self, look: CallState) -> Damage:
        """A change that it made on some ranks only would go unseen, and the job would train on."""
        job, changes = self._state.aside, [done.changed for done in look.results.values()]
        if job is None or job.order.solo:
            return Damage.NONE
        if any(changed.hooks for changed in changes):
            return Damage.MODELS
        is_partial = look.order.noun == "cell" and not set(job.ranks) <= set(look.ranks)
        return Damage.REPLICAS if is_partial or any(c.state for c in changes) else Damage.NONE

    def may_go_on(self) -> bool:
        state, job = self._state, self._state.aside
        if job is None or state.active:
            return False
        if job.must_end:
            return True
        if state.health is Health.STALLED or any(call.order.now for call in state.queue):
            return False
        if job.paused:
            state.show_status(job, "paused between two steps; %nbdist resume goes on")
        return not job.paused

    def bring_back(self) -> CallState:
        state, job = self._state, self._state.aside
        assert job is not None
        state.aside = None
        state.active.append(job)
        job.deadline += state.now - state.aside_since
        state.wake_at(job.deadline)
        state.do(do.Resume(job.id, job.ranks))
        state.show_status(job, "")
        for rank in job.working:
            state.ranks[rank].status = Status.RUNNING
        if job.must_end:  # The interrupt ends the hold.
            job.held.clear()
        self._release(job)
        return job
