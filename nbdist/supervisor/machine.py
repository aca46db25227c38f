"""The supervisor's decisions: events in, actions out, with no clock, socket or screen.

A call for given ranks has the pool to itself. Calls for any rank run side by side, one on each.
The watch frees ranks that wait in vain, and the repair runs between calls. A job that is held at a
step boundary is set aside, and looks have the pool meanwhile.
"""

from __future__ import annotations

import math

from nbdist.devices.selection import name_ranks
from nbdist.errors import DeadlockError, NbdistError, RankDiedError, TransferError
from nbdist.supervisor import actions as do
from nbdist.supervisor import deadlock, report
from nbdist.supervisor import events as on
from nbdist.supervisor.holds import Holds
from nbdist.supervisor.repair import Repair
from nbdist.supervisor.state import CallState, Damage, Health, Phase, State, Status
from nbdist.supervisor.stops import Stops
from nbdist.supervisor.watch import Watch
from nbdist.wire import messages as m
from nbdist.wire.traffic import Snapshot

_FIRST_LOOK_SECONDS = 0.2


class Dropped(NbdistError):
    """The call never started, because a rank was replaced while it was queued."""


class Machine:
    def __init__(self, size: int, *, hosts: int = 1, sees_whole_group: bool = True) -> None:
        self.state = State(size, hosts, sees_whole_group)
        self.repair = Repair(self.state)
        self._holds = Holds(self.state)
        self._watch = Watch(self.state, self._holds)
        self._stops = Stops(self.state, self._watch, self.repair, self._holds)

    def handle(self, event: on.Event) -> list[do.Action]:
        state = self.state
        if isinstance(event, on.Tick):
            state.now = event.now
            if event.now < state.alarm:
                return []
        if state.health is not Health.BROKEN or isinstance(event, on.Submitted):
            self._take(event)
            self._advance()
        actions, state.actions = state.actions, []
        return actions

    @property
    def groups_are_broken(self) -> bool:
        return Damage.GROUPS in (self.state.damage, self.repair.damage)

    @property
    def is_stopping(self) -> bool:
        """Whether a stop has yet to take effect, on ranks that are not known to be stuck."""
        state = self.state
        calls = [call for call in state.calls if call.stops]
        return any(rank.doomed for rank in state.ranks) or any(
            not call.warned & call.working - call.killed for call in calls
        )

    def _take(self, event: on.Event) -> None:
        state = self.state
        match event:
            case on.Tick():
                state.alarm = math.inf
                self._stops.tick()
                self._watch.tick()
                self.repair.tick()
            case on.Submitted(order):
                self._enqueue(CallState(order))
            case on.Stopped(calls, cause):
                self._stops.stop(calls, cause)
            case on.Paused(job, paused):
                self._holds.pause(job, paused)
            case on.Held(rank, held):
                self._holds.hear_held(rank, held)
            case on.Handed() | on.Delivered() | on.Ran() | on.Finished():
                call = self._call_on(event.rank)
                if call is not None and call.id == event.call and event.rank in call.busy:
                    self._follow(call, event.rank, event)
            case on.Answered(ask, number, value):
                state.ranks[number].unheard_since = None
                if ask in state.owed:
                    self.repair.hear(event)
                elif isinstance(value, m.Pace):
                    self._holds.hear_pace(ask, value)
                elif ask == state.ranks[number].probe and isinstance(value, Snapshot):
                    self._watch.hear(number, value)
            case on.Prompted(rank, prompt):
                self._prompt(rank, prompt)
            case on.Died(rank, death):
                self._bury(rank, death)
            case on.LinksChecked(cut):
                state.cut, state.checking_links = cut, False
            case on.Faulted(error):
                self._start_afresh(error)
            case on.Broke(why):
                state.health, state.why = Health.BROKEN, why
                for dead in state.ranks:
                    dead.status, dead.doomed, dead.unheard_since = Status.DEAD, False, None

    def _call_on(self, rank: int) -> CallState | None:
        return next((call for call in self.state.active if rank in call.ranks), None)

    def _advance(self) -> None:
        state = self.state
        if state.health is Health.BROKEN:
            for call in state.calls:
                call.error = call.error or NbdistError(state.why)
                self._end(call)
            return
        is_calm = state.health is Health.READY and not state.queue and state.aside is None
        if is_calm and state.active and all(call.is_left_to_run for call in state.active):
            return  # As after most events.
        for call in [c for c in state.queue if c.stops]:
            # The caller's next plan must know of the death that its stop caused.
            if call.released or not any(state.ranks[rank].doomed for rank in call.killed):
                self._end(call)
        while True:
            for call in [c for c in state.active if not (c.moving or c.working)]:
                self._next_phase(call)
            self._holds.gather()
            self._stops.land()
            if all(call.phase is Phase.REPAIRING for call in state.active):
                self.repair.advance()
            if state.health in (Health.DAMAGED, Health.REPAIRING):
                return
            for call in [c for c in state.active if c.phase is Phase.REPAIRING]:
                self._end(call)
            if self._holds.may_go_on():
                self._stops.carry_on(self._holds.bring_back())
            elif not self._start_next():
                break
        if state.health is Health.STALLED:
            for call in state.queue:
                self.repair.warn(call)

    # Before a call starts

    def _enqueue(self, call: CallState) -> None:
        state = self.state
        ahead = [c for c in state.calls if c.busy and not c.order.any_rank]
        if call.order.now:
            self._stops.start_clock(call)  # No boundary may ever come.
        elif state.aside is not None and state.aside.paused:
            state.do(do.Say(call.id, "queued behind a paused job; %nbdist resume lets it go on"))
        elif ahead and not call.order.any_rank:
            text = (
                "queued behind work that is still running; %nbdist interrupt stops it, and a cell "
                "with --now runs between two of its steps"
            )
            if stuck := ahead[0].warned & ahead[0].working:
                text = (
                    f"queued behind work that {name_ranks(stuck)} has not stopped; "
                    "%nbdist interrupt replaces that rank, which loses its variables"
                )
            state.do(do.Say(call.id, text))
        state.queue.append(call)

    def _start_next(self) -> bool:
        """False if none can start."""
        state = self.state
        call = next((c for c in state.queue if c.order.now or state.aside is None), None)
        if call is None:
            return False
        ranks = () if call.stops else self._ranks_for(call.order)
        if not ranks:
            return False
        if state.health is Health.DEGRADED and self._is_worth_a_retry(call):
            call.retried, state.health = True, Health.DAMAGED
            return True
        if state.why and not call.order.any_rank:
            state.do(do.Say(call.id, state.why))
        if self._refuse(call, ranks):
            self._end(call)
            return True
        state.queue.remove(call)
        state.active.append(call)
        call.phase, call.ranks, call.started = Phase.DELIVERING, ranks, state.now
        call.warned.clear()
        self._stops.start_clock(call)
        state.do(do.Begin(call.id, ranks, is_look=state.aside is not None))
        if spread := self._holds.describe_spread():
            state.do(do.Say(call.id, spread))
        state.show_status(call, "")
        while state.unsaid:
            state.do(do.Say(call.id, state.unsaid.pop(0)))
        for rank in ranks:
            state.ranks[rank].blank = False
            if rank in call.order.needs_names:
                call.moving.add(rank)
                state.do(do.Deliver(call.id, rank))
        self._watch.call_began(_FIRST_LOOK_SECONDS)
        return True

    def _ranks_for(self, order: on.Order) -> tuple[int, ...]:
        """Where the call can start now."""
        state = self.state
        if not all(order.any_rank and call.order.any_rank for call in state.active):
            return ()
        taken = {rank for call in state.active for rank in call.ranks}
        if state.health is Health.STALLED:
            taken |= self.repair.unavailable()
        if order.any_rank:
            return tuple(rank for rank in order.ranks if rank not in taken)[:1]
        return order.ranks if taken.isdisjoint(order.ranks) else ()

    def _is_worth_a_retry(self, call: CallState) -> bool:
        """A call on one living rank of several needs no collective, and should start at once."""
        state, ranks = self.state, call.order.ranks
        lone = len(ranks) == 1 < len(state.ranks) and ranks[0] in state.living()
        return not (call.retried or call.order.any_rank or lone or state.host_is_lost)

    def _refuse(self, call: CallState, ranks: tuple[int, ...]) -> bool:
        state = self.state
        call.deaths = {rank: death for rank in ranks if (death := state.ranks[rank].death)}
        call.vacant = frozenset(call.deaths)
        if state.unreported and call.order.deaths == state.deaths:
            if not state.host_is_lost:  # Then the user is saving what is left.
                call.deaths |= state.unreported
            state.unreported = {}
        if not call.deaths and call.order.deaths != state.deaths:
            noun = call.order.noun
            call.error = Dropped(f"a rank died while this {noun} was queued, so it was not run")
        return bool(call.deaths or call.error)

    # While it runs

    def _follow(
        self, call: CallState, rank: int, event: on.Handed | on.Delivered | on.Ran | on.Finished
    ) -> None:
        call.moving.discard(rank)
        call.working.discard(rank)
        match event:
            case on.Handed():
                call.working.add(rank)
                self.state.ranks[rank].status = Status.RUNNING
                return
            case on.Delivered(receipt=receipt):
                for note in receipt.notes:
                    self.state.do(do.Say(call.id, note))
                if receipt.refusal and not call.stops:
                    call.refusals.setdefault(receipt.refusal, []).append(rank)
            case on.Ran(done=done):
                self._record(call, rank, done)
            case on.Finished(error=error):
                call.error = call.error or error
        failed = rank in call.results and call.results[rank].failure is not None
        failed = failed and rank in report.causes(call.outcome())
        self.state.ranks[rank].status = Status.FAILED if failed else Status.IDLE

    def _record(self, call: CallState, rank: int, done: m.Done) -> None:
        state = self.state
        call.results[rank], state.ranks[rank].traffic = done, done.traffic
        if done.value_follows and call.stops:
            state.do(do.CancelTransfer(call.id, rank))
        elif done.value_follows:
            call.moving.add(rank)
        if done.failure and not state.sees_whole_group and call.stopping_since is None:
            call.stopping_since = state.now  # The others may be waiting for it.
            for other in sorted(call.working):
                state.do(do.Tell(other, m.Interrupt(call.order.stamp)))
                state.do(do.Tell(other, m.Abort()))
        if call.working:
            self._watch.look_soon()

    def _prompt(self, rank: int, prompt: m.Prompt) -> None:
        call = self._call_on(rank)
        if call is None or call.released or call.order.any_rank:  # Nobody may be reading a map.
            self.state.do(do.Tell(rank, m.Answer(None)))
        elif not call.stops or prompt.interrupted == call.order.stamp:  # Or the stop will end it.
            self.state.do(do.ShowPrompt(call.id, rank, prompt))

    def _next_phase(self, call: CallState) -> None:
        state = self.state
        if call.phase is Phase.DELIVERING:
            if call.refusals:
                lines = (f"on {name_ranks(r)}, {text}" for text, r in call.refusals.items())
                call.error = TransferError("\n".join(lines))
            if not (call.error or call.deaths or call.stops):
                call.phase, call.moving = Phase.RUNNING, set(call.ranks)
                for rank in call.ranks:
                    state.do(do.Run(call.id, rank))
                return
        if call.phase is not Phase.REPAIRING:
            self._assess(call)
            call.phase = Phase.REPAIRING
            if call.order.any_rank:  # The repair has to wait for the others like it.
                self._end(call)

    # After it

    def _assess(self, call: CallState) -> None:
        """Decide what the end of this call leaves to repair."""
        state = self.state
        failures = {rank: done.failure for rank, done in call.results.items() if done.failure}
        for rank, failure in failures.items():
            if failure.ruined and state.sees_whole_group and rank in state.living():
                self.repair.replace(rank)
            if failure.from_peer or failure.among_messages:
                state.harm(Damage.GROUPS)
            elif not (call.order.any_rank or failure.between_steps):
                state.harm(Damage.MODELS if failure.in_a_pass else Damage.REPLICAS)
        if damage := self._holds.damage_of(call):
            state.harm(damage)
        if state.damage is Damage.GROUPS or state.health not in (Health.READY, Health.DAMAGED):
            return
        results = call.results.items()
        ended = {r: Snapshot(d.traffic, d.operations) for r, d in results if d.operations}
        if ended and not failures and (text := deadlock.mixed_up(ended)):
            state.harm(Damage.GROUPS)
            call.error = call.error or DeadlockError(text, call.ranks)
        elif state.sees_whole_group and (left := state.leftovers()):
            if state.aside is not None and left == state.aside.in_flight:
                return
            state.harm(Damage.GROUPS)
            if not failures:
                state.do(do.Say(call.id, deadlock.describe_leftovers(left)))

    def _end(self, call: CallState) -> None:
        state = self.state
        state.release(call)
        if call is state.aside:
            state.aside = None
        else:
            (state.queue if call.phase is Phase.QUEUED else state.active).remove(call)
        state.do(do.End(call.id))

    def _bury(self, number: int, death: m.Died) -> None:
        state, rank = self.state, self.state.ranks[number]
        is_news = not (rank.doomed or rank.blank)
        if not rank.blank:
            state.deaths += 1
            state.do(do.ForgetNames(number))
        rank.death, rank.doomed, rank.unheard_since = death, False, None
        self.repair.lose(number)
        calls = [call for call in state.calls if number in call.ranks]
        for call in calls:
            if number in call.moving:
                state.do(do.CancelTransfer(call.id, number))
            call.moving.discard(number)
            call.working.discard(number)
            call.held.pop(number, None)
        if state.aside and state.aside in calls and not is_news:
            text = f"rank {number} was replaced while the job was held, so it cannot go on"
            state.aside.error = RankDiedError(text, [number])
        if is_news:
            for deaths in [call.deaths for call in calls if not call.released] or [
                state.unreported
            ]:
                deaths[number] = death
        self._watch.look_soon()

    def _start_afresh(self, error: str) -> None:
        """Our record of the calls may be wrong, so stop whatever runs and build new groups."""
        state = self.state
        for call in state.calls:
            for rank in sorted(call.working):
                state.do(do.Tell(rank, m.Interrupt(call.order.stamp)))
                state.ranks[rank].status = Status.IDLE
        state.aside = None
        state.active.clear()
        state.queue.clear()
        state.abort_groups()
        self.repair.give_up(error)
