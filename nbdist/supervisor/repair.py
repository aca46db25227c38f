"""Brings the pool back to where the next collective is right. It takes steps only between calls.

Each step asks the ranks something, and ends when all have answered or died. A death or an error
spoils the attempt, and the next one starts from the top. No rank that lives is ended unasked.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping
from typing import Any

from nbdist.devices.selection import name_ranks
from nbdist.supervisor import accumulation
from nbdist.supervisor import actions as do
from nbdist.supervisor.events import Answered
from nbdist.supervisor.replicas import diverged
from nbdist.supervisor.state import CallState, Damage, Health, Phase, State, Status, fresh_traffic
from nbdist.wire import messages as m

_ATTEMPTS = 12  # Ranks may go on dying, or each successor may crash as it joins.
_ERRORS = 3  # Attempts in a row that may fail with no death to explain it.
_PULSE_SECONDS = 0.5
_TELL_SECONDS = 2.0
_OVERDUE_SECONDS = 30.0  # For a step, on a rank whose side thread still answers.


class Step(enum.Enum):
    KILL = "ending the ranks that cannot go on"
    CHECK_LINKS = "checking the links between the hosts"
    LEAVE = "leaving the old process groups"
    LIST_TOUCHED = "listing the survivors' variables"
    SPAWN = "starting new ranks"
    OPEN_STORE = "opening a store"
    JOIN = "joining the new process groups"
    RESCUE = "saving the survivors' training state"
    SETTLE = "checking the models"
    GIVE_UP = "closing the process groups"


# In these steps each rank waits for the others, so only an abort ends a failed one. NCCL can take
# a minute to connect many hosts.
_JOINT_SECONDS = {Step.JOIN: 120.0, Step.RESCUE: 900.0}


class Repair:
    def __init__(self, state: State) -> None:
        self.count = 0  # Of the times that the groups were torn down.
        self.damage = Damage.NONE  # What this attempt mends.
        self.stalled: set[int] = set()  # The ranks that it has waited for too long.
        self._state = state
        self._step = Step.KILL
        self._since = self._began = 0.0
        self._answers: dict[int, Any] = {}
        self._spoiled = ""  # Why this attempt cannot succeed.
        self._attempts = self._errors = 0
        self._layout = m.Layout()
        self._apart = False  # The ranks have left the groups of `_layout`, and not all are back.
        self._ruined: set[int] = set()
        self._replaced: set[int] = set()  # Since the last rescue.
        self._has_told_way_back = False
        self._named: set[int] = set()  # Stalled ranks that the user has been told of.
        self._failure = ""  # Why the last repair failed.

    @property
    def is_under_way(self) -> bool:
        return self._state.health in (Health.REPAIRING, Health.STALLED)

    def named(self) -> set[int]:
        return self._named & self.stalled

    def unavailable(self) -> set[int]:
        """The ranks that cannot take a call while the repair is stalled."""
        state = self._state
        absent = {number for number, rank in enumerate(state.ranks) if rank.death}
        return self.stalled | state.owing() | absent | self._ruined

    # What happens to it

    def replace(self, rank: int) -> None:
        """The rank's process is of no more use."""
        self._ruined.add(rank)
        self._try_again()

    def lose(self, number: int) -> None:
        state, rank = self._state, self._state.ranks[number]
        had_started = rank.status not in (Status.STARTING, Status.DEAD)
        rank.status = Status.DEAD
        if had_started:  # Otherwise its spawn answers, and says why.
            state.owed = {ask: owed for ask, owed in state.owed.items() if owed[0] != number}
            self._errors = 0
            if self.is_under_way and self._step in (Step.OPEN_STORE, *_JOINT_SECONDS):
                self._spoil(f"rank {number} died")
            self._replaced.add(number)
            state.way_back = ""
            self._try_again()
        self._ruined.discard(number)
        self._review()

    def hear(self, answer: Answered) -> None:
        state, rank = self._state, self._state.ranks[answer.rank]
        _, request = state.owed.pop(answer.ask)
        if request is None and answer.error:
            rank.status, rank.doomed = Status.DEAD, False
        elif request is None and rank.status is Status.STARTING:
            rank.status, rank.death = Status.IDLE, None
        elif isinstance(request, m.Join):
            rank.traffic = fresh_traffic(len(state.ranks), request.layout.group_count)
        elif isinstance(answer.value, m.Rescued):
            rank.traffic = answer.value.traffic
        if request != m.Abort():
            if answer.error:
                self._fail(answer.rank, answer.error)
            else:
                self._answers[answer.rank] = answer.value
        self._review()

    def give_up(self, why: str) -> None:
        """If a repair is under way, it may be what raised, so it must not go round again."""
        self._state.harm(Damage.GROUPS)
        if self.is_under_way:
            self._spoiled, self._attempts = why, _ATTEMPTS
            self._state.wake_at(self._state.now + _PULSE_SECONDS)

    def _fail(self, rank: int, error: str) -> None:
        cause = error.strip().splitlines()[-1]
        if self._step is Step.SETTLE:  # The groups work, so this is no reason to hold calls up.
            self._state.note(f"the models of rank {rank} could not be checked: {cause}")
        else:
            self._spoil(f"rank {rank} failed while {self._step.value}: {cause}")

    def _spoil(self, why: str) -> None:
        if not self._spoiled:
            self._spoiled, self._since = why, self._state.now
            self._free_joiners()

    def _free_joiners(self) -> None:
        if any(isinstance(request, (m.Join, m.Rescue)) for _, request in self._state.owed.values()):
            self._state.abort_groups()

    def _try_again(self) -> None:
        self._state.harm(Damage.GROUPS)
        if self._state.health is Health.DEGRADED:
            self._state.health = Health.DAMAGED

    # Waiting

    def tick(self) -> None:
        state = self._state
        if not self.is_under_way:
            return
        if state.now - self._since >= _PULSE_SECONDS:
            state.probe(m.Pulse())
        if self._spoiled:  # An abort does nothing to a join that has yet to start.
            self._free_joiners()
        elif state.now - self._since > (limit := _JOINT_SECONDS.get(self._step, math.inf)):
            self._spoil(f"the ranks had not finished {self._step.value} after {limit:.0f} s")
        self._review()
        if state.now - self._began > _TELL_SECONDS:
            for call in [*state.active, *state.queue]:
                if not call.busy:
                    state.show_status(call, f"repairing the pool: {self._step.value}")
        state.wake_at(state.now + _PULSE_SECONDS)

    def _awaited(self) -> set[int]:
        doomed = {number for number, rank in enumerate(self._state.ranks) if rank.doomed}
        return self._state.owing() | doomed

    def _review(self) -> None:
        """Work out who holds the repair up."""
        state = self._state
        if not self.is_under_way:
            return
        awaited = self._awaited()
        joining = self._step in _JOINT_SECONDS and bool(awaited)
        self.stalled = state.silent() if joining else state.silent() & awaited
        how = "does not answer (it may be paused, or stuck in native code)"
        overdue = state.now - self._since > _OVERDUE_SECONDS and (self._spoiled or not joining)
        if overdue and not self.stalled:
            self.stalled, how = awaited & set(state.living()), f"is stuck {self._step.value}"
        self._named &= self.stalled
        state.health = Health.STALLED if self.stalled else Health.REPAIRING
        state.why = ""
        if self.stalled:
            state.why = f"the pool's repair waits for {name_ranks(self.stalled)}, which {how}"
            for call in state.active:
                if call.phase is Phase.REPAIRING:
                    self.warn(call)

    def warn(self, call: CallState) -> None:
        """Tell a call which ranks it waits for. From now on its time limit runs."""
        state = self._state
        if call.released or (call.stops and call.phase is Phase.QUEUED):
            return
        if self.stalled <= call.warned & self._named:
            return
        call.warned, self._named = set(self.stalled), set(self.stalled)
        way = "interrupt this" if call.phase is Phase.QUEUED else "use %nbdist interrupt"
        text = (
            f"{state.why}. The other ranks keep their variables. Wait for it, or {way} to "
            "replace it, which loses its variables."
        )
        state.do(do.Say(call.id, text, urgent=True))
        if call.order.timeout:
            call.deadline = min(call.deadline, state.now + call.order.timeout)

    # Steps

    def advance(self) -> None:
        state = self._state
        if state.health is Health.DAMAGED:
            self._began, self._attempts, self._has_told_way_back = state.now, 0, False
            self._errors = _ERRORS - 1 if self._failure else 0  # A call is waiting for a retry.
            state.health, state.why = Health.REPAIRING, ""
            state.wake_at(state.now + _PULSE_SECONDS)
            self._attempt()
        while state.health is Health.REPAIRING and not self._awaited():
            if self._step is Step.CHECK_LINKS and state.checking_links:
                return
            self._next_step(self._step, self._answers)

    def _attempt(self) -> None:
        state = self._state
        self._attempts += 1
        self.damage, state.damage = max(self.damage, state.damage), Damage.NONE
        self._spoiled = ""
        self._enter(Step.KILL)
        for rank in sorted(self._ruined):
            state.kill(rank)
        if gone := self._ruined | {n for n, rank in enumerate(state.ranks) if rank.death}:
            for call in state.active:
                state.show_status(call, f"replacing {name_ranks(gone)}")

    def _enter(self, step: Step) -> None:
        self._step, self._since, self._answers = step, self._state.now, {}

    def _next_step(self, done: Step, answers: Mapping[int, Any]) -> None:
        state = self._state
        living = state.living()
        if done is Step.LEAVE:
            self._remember(answers)
        if done is Step.GIVE_UP:
            self._finish(Health.DEGRADED)
        elif state.host_is_lost:  # The rest can only give up their values.
            self._failure = ""
            self._finish(Health.DEGRADED)
        elif self._spoiled:
            self._errors += 1
            if done is Step.RESCUE and self._errors > 1:  # It must not cost the groups.
                self._show_way_back(f"The training state was not saved: {self._spoiled}.")
            self._start_over(self._spoiled)
        elif done is Step.KILL and max(self.damage, state.damage) is not Damage.GROUPS:
            self._settle()
        elif done is Step.KILL:
            self._enter(Step.CHECK_LINKS)  # Joining across a cut would hold the main threads.
            if state.hosts > 1:
                state.check_links()
        elif done is Step.CHECK_LINKS and state.cut:
            self._give_up(f"{state.cut}, so collectives fail until that link is back")
        elif done is Step.CHECK_LINKS:
            self.count += 1
            self.damage, state.damage = Damage.GROUPS, Damage.NONE
            self._enter(Step.LEAVE)
            state.ask(living, m.Leave(bool(self._replaced)))
        elif done is Step.SETTLE:
            self._report(answers)
        elif done is Step.JOIN and self._replaced:
            self._apart = False
            self._enter(Step.RESCUE)
            state.ask(living, m.Rescue(frozenset(self._replaced)))
        elif done is Step.JOIN:
            self._apart = False
            self._settle()
        elif done is Step.RESCUE:
            self._show_way_back(answers[0].way_back)
            self._settle()
        elif done is Step.LIST_TOUCHED:
            self._enter(Step.SPAWN)
            for rank in sorted(set(range(len(state.ranks))).difference(living)):
                state.spawn(rank, frozenset().union(*answers.values()))
        elif len(living) < len(state.ranks) and done is Step.LEAVE:
            self._enter(Step.LIST_TOUCHED)
            state.ask(living, m.ListTouched())
        elif len(living) < len(state.ranks):
            self._start_over("ranks keep dying")
        elif done is Step.OPEN_STORE:
            state.damage = Damage.NONE  # The new groups undo whatever was done to the old ones.
            self._enter(Step.JOIN)
            state.ask(living, m.Join(answers[0], self._layout))
        else:
            self._enter(Step.OPEN_STORE)
            state.ask([0], m.OpenStore())

    def _show_way_back(self, text: str) -> None:
        """In the error that tells of the death, if that is yet to come."""
        state, self._replaced, self._has_told_way_back = self._state, set(), bool(text)
        if state.unreported or any(call.deaths and not call.released for call in state.calls):
            state.way_back = text
        elif text:
            state.note(text)

    def _remember(self, layouts: Mapping[int, m.Layout]) -> None:
        # A rank that never finished joining reports nothing, and has no say.
        layouts = {rank: layout for rank, layout in layouts.items() if layout.group_count}
        if layouts and not self._apart:
            self._layout = merge_layouts(layouts)
        self._apart = True

    def _start_over(self, why: str) -> None:
        self.damage = Damage.GROUPS
        if self._attempts < _ATTEMPTS and self._errors < _ERRORS:
            self._attempt()
        else:
            self._give_up(f"the process groups could not be rebuilt, so collectives fail: {why}")

    def _give_up(self, why: str) -> None:
        self._failure = (
            f"{why}. The ranks keep their variables, and code without collectives still runs. "
            "Each call on several ranks tries the repair again"
        )
        self._state.note(self._failure)
        self._enter(Step.GIVE_UP)
        self._state.abort_groups()

    def _settle(self) -> None:
        state = self._state
        self._enter(Step.SETTLE)
        if self.count or any(sum(r.traffic.collectives.values()) > 1 for r in state.ranks):
            state.ask(state.living(), m.Settle(resets=self.damage >= Damage.MODELS))

    def _report(self, answers: Mapping[int, m.Settled]) -> None:
        state = self._state
        notes = [note for rank in sorted(answers) for note in answers[rank].notes]
        if not self._has_told_way_back:  # That covers replicas that differ.
            sums = {rank: answer.checksums for rank, answer in answers.items()}
            notes += diverged(sums, by_look=state.aside is not None)
        if spoiled := accumulation.spoiled(answers.values()):
            notes += map(accumulation.describe_dropped, sorted(spoiled))
            for rank in state.living():
                state.do(do.Tell(rank, m.DropGradients(spoiled)))
        for note in dict.fromkeys(notes):
            state.note(note)
        self.damage = Damage.NONE
        if state.damage is Damage.GROUPS:
            self._start_over("ranks keep dying")
        elif state.damage:
            self._attempt()
        else:
            self._finish(Health.READY)

    def _finish(self, health: Health) -> None:
        state = self._state
        if health is Health.READY:
            state.unsaid = [note for note in state.unsaid if note != self._failure]
            self._failure = ""
        else:
            state.damage = Damage.GROUPS
        state.health, state.why = health, self._failure
        for rank in state.ranks:
            rank.blank, rank.unheard_since = rank.blank and rank.death is not None, None


def merge_layouts(layouts: Mapping[int, m.Layout]) -> m.Layout:
    """The sub-groups that all their surviving members have, in an order that all agree on."""
    specs = {spec for layout in layouts.values() for spec in layout.groups}
    whole = [s for s in specs if all(s in layouts[r].groups for r in s.ranks if r in layouts)]
    whole.sort(key=lambda spec: (len(spec.name), spec.name, spec.ranks))
    return m.Layout(tuple(whole), max(layout.group_count for layout in layouts.values()))
