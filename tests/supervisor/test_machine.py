"""The supervisor's rules, under any order of calls, stops, deaths, silences and lost replies."""

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from nbdist.supervisor import events as on
from nbdist.supervisor import report
from nbdist.supervisor.state import Health
from tests.supervisor.world import LOOPS, PROGRAMS, World

SIZE = 3
ranks = st.integers(0, SIZE - 1)
some_ranks = st.just(set(range(SIZE))) | st.sets(ranks, min_size=1)
timeouts = st.sampled_from([None, None, None, 0.5, 20])
programs = st.tuples(*[st.sampled_from((*PROGRAMS, "barrier", "barrier"))] * SIZE)


def sum_on_all(world):
    call = world.submit(world.all, ("barrier",) * world.size)
    world.wait(3)
    return report.error_of(call.outcome)


class Rules(RuleBasedStateMachine):
    """`World` checks the rest, at each action."""

    @initialize()
    def start(self):
        self.world = World(SIZE)

    @rule(where=some_ranks, code=programs, names=st.frozensets(ranks), timeout=timeouts)
    def call(self, where, code, names, timeout):
        self.world.submit(where, code, needs_names=names, timeout=timeout)

    @rule(where=some_ranks, code=st.sampled_from(["return", "raise", "ruin", "compute", "native"]))
    def map_item(self, where, code):
        self.world.submit(where, (code,) * SIZE, any_rank=True)

    @rule(code=st.just(("train",) * SIZE) | st.tuples(*[st.sampled_from((*LOOPS, "pass"))] * SIZE))
    def job(self, code):
        self.world.submit(self.world.all, code)
        self.world.wait(0.1)

    @rule(where=some_ranks, code=programs, timeout=timeouts, seconds=st.sampled_from([0, 1]))
    def look(self, where, code, timeout, seconds):
        self.world.submit(where, code, timeout=timeout, now=True)
        self.world.wait(seconds)

    @rule(paused=st.booleans())
    def pause_or_resume(self, paused):
        self.world.feed(on.Paused(None, paused))

    @rule(rank=ranks)
    def one_rank_steps_on(self, rank):
        self.world.refuel(rank)

    @precondition(lambda self: self.world.open_calls())
    @rule(index=st.integers(0, 3), cause=st.sampled_from(on.Cause))
    def stop(self, index, cause):
        calls = self.world.open_calls()
        self.world.stop((calls[index % len(calls)].order.id,), cause)

    @rule()
    def interrupt_all(self):
        self.world.stop(None, on.Cause.COMMAND)

    @rule(steps=st.lists(ranks, min_size=1, max_size=24))
    def some_replies_come(self, steps):
        for rank in steps:
            self.world.work(rank)
            if self.world.mail[rank]:
                self.world.pass_on(rank)

    @rule(rounds=st.integers(1, 12))
    def all_move_a_little(self, rounds):
        self.some_replies_come(list(range(SIZE)) * rounds)

    @rule(seconds=st.sampled_from([0.1, 1, 7]), lively=st.booleans())
    def time_passes(self, seconds, lively):
        self.world.wait(seconds, lively)

    @rule(rank=ranks)
    def code_finishes(self, rank):
        self.world.finish(rank)

    @rule(rank=ranks)
    def death(self, rank):
        self.world.kill(rank)

    @rule(first=ranks, rounds=st.integers(0, 8), second=ranks, pauses=st.booleans())
    def second_fault_in_a_repair(self, first, rounds, second, pauses):
        self.world.kill(first)
        self.all_move_a_little(rounds)
        self.ailment_comes_or_goes(second, "paused") if pauses else self.world.kill(second)

    @rule(rank=ranks, ailment=st.sampled_from(["paused", "cannot_join"]))
    def ailment_comes_or_goes(self, rank, ailment):
        if process := self.world.processes[rank]:
            setattr(process, ailment, not getattr(process, ailment))

    @rule(fail=st.booleans())
    def spawns(self, fail):
        self.world.spawns_fail = fail

    @rule(rank=ranks)
    def reply_is_lost(self, rank):
        self.world.work(rank)
        mail = self.world.mail[rank]
        starting = self.world.machine.state.ranks[rank].death
        if mail and isinstance(mail[0], (on.Answered, on.Ran, on.Delivered)) and not starting:
            mail.popleft()

    @rule()
    def our_own_code_raises(self):
        self.world.fault()

    @rule()
    def a_wait_for_a_silent_rank_names_it(self):
        world = self.world
        world.wait(7)
        paused = {rank for rank in world.all if getattr(world.processes[rank], "paused", False)}
        before = {call: set(call.working) for call in world.machine.state.active}
        world.wait(7)
        for state in world.machine.state.active:
            call = world.calls[state.id]
            if paused & state.working & before.get(state, set()) and not call.order.any_rank:
                assert "no answer from" in call.status or state.paused
        if world.machine.state.health is Health.STALLED:
            for state in world.machine.state.queue:
                assert "repair waits for" in "".join(world.calls[state.id].said)

    @invariant()
    def a_call_for_given_ranks_has_the_pool_to_itself(self):
        active = self.world.machine.state.active
        taken = [rank for call in active for rank in call.ranks]
        assert len(taken) == len(set(taken))
        assert len(active) <= 1 or all(call.order.any_rank for call in active)

    def teardown(self):
        """Stops alone end every wait. Once the ailments are gone, the pool is whole again."""
        world = getattr(self, "world", None)
        if world is None:
            return
        for _ in range(4):
            if world.open_calls():
                world.stop(None, on.Cause.COMMAND)
                world.wait(3)
        assert all(call.outcome for call in world.calls.values())
        world.spawns_fail = False
        for rank, process in enumerate(world.processes):
            if process:
                process.paused = process.cannot_join = False
                world.finish(rank)
        for _ in range(8):  # A lost reply takes long to notice, and a death is reported once.
            call = world.submit(world.all, ("barrier",) * SIZE)
            for seconds in (1, 35, 130):
                if call.outcome is None:
                    world.wait(seconds)
                if call.outcome is None and "repair waits for" in "".join(call.said):
                    world.stop((call.order.id,), on.Cause.BUTTON)
                    world.wait(1)
            assert call.outcome is not None
            if report.error_of(call.outcome) is None:
                break
        assert report.error_of(call.outcome) is None
        assert world.machine.state.health is Health.READY and not world.open_calls()


TestRules = Rules.TestCase
TestRules.settings = settings(
    max_examples=400, stateful_step_count=40, suppress_health_check=list(HealthCheck)
)


@pytest.mark.parametrize("victims", [(0, 1), (1, 0), (2, 2), (1, 2, 0)])
@pytest.mark.parametrize("rounds", range(16))
def test_deaths_at_any_moment_of_a_repair_cost_only_those_ranks(victims, rounds):
    world = World(4)
    survivor = world.processes[3]
    for victim in victims:
        world.kill(victim)
        for rank in list(world.all) * rounds:
            world.work(rank)
            if world.mail[rank]:
                world.pass_on(rank)
    world.wait(3)
    assert world.machine.state.health is Health.READY and world.processes[3] is survivor
    assert set(sum_on_all(world).ranks) == set(victims)
    assert sum_on_all(world) is None


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("look", ["barrier", "raise", "stray"])
@pytest.mark.parametrize("lead", range(4))
def test_a_look_finds_all_ranks_at_one_step_and_the_job_goes_on(loop, look, lead):
    world = World(3)
    job = world.submit(world.all, (loop,) * 3)
    world.wait(0.1)
    for rank in (0, 1, 2, 0, 1, 0, 0)[: 2 * lead]:
        world.refuel(rank)
        world.work(rank)
    world.feed(on.Paused(None, True))
    call = world.submit(world.all, (look, "barrier", "barrier"), now=True)
    world.wait(600)
    assert call.ended and len({process.held.steps for process in world.processes}) == 1
    world.feed(on.Paused(None, False))
    world.wait(5)
    assert job.outcome is None and not any(process.held for process in world.processes)


def test_a_pause_does_not_count_towards_the_time_limit():
    world = World(2)
    job = world.submit(world.all, ("train",) * 2, timeout=10)
    world.feed(on.Paused(None, True))
    world.wait(100)
    world.feed(on.Paused(None, False))
    world.wait(5)
    assert job.outcome is None
    world.wait(10)
    assert job.outcome.timed_out


def stalled_world():
    world = World(2)
    world.processes[1].paused = True
    first = world.submit([0], ("stray", ""))
    return world, first


def test_a_stop_before_the_message_spares_the_silent_rank():
    world, first = stalled_world()
    world.wait(1)
    world.stop((first.order.id,), on.Cause.BUTTON)
    world.wait(10)
    world.stop(None, on.Cause.COMMAND)
    assert first.outcome.interrupted and world.processes[1].paused


def test_a_silent_rank_that_comes_back_is_not_replaced_by_a_later_stop():
    world, first = stalled_world()
    silent = world.processes[1]
    world.wait(10)
    assert "waits for rank 1" in first.said[-1] and first.ended
    silent.paused = False
    world.wait(1)
    world.stop(None, on.Cause.COMMAND)
    assert sum_on_all(world) is None and world.processes[1] is silent


def test_a_time_limit_ends_the_wait_for_a_silent_rank_and_spares_it():
    world, _ = stalled_world()
    world.wait(10)
    call = world.submit([0, 1], ("pass", "pass"), timeout=2)
    world.wait(3)
    assert isinstance(report.error_of(call.outcome), TimeoutError) and world.processes[1].paused


def test_a_note_of_a_repair_that_outlasts_its_call_goes_to_the_next():
    world = World(2)
    world.processes[0].cannot_join = True
    world.kill(1)
    world.wait(5)
    assert sum_on_all(world).ranks == [1]
    alone = world.submit([0], ("return", ""))
    world.wait(1)
    assert report.error_of(alone.outcome) is None and "too many open files" in alone.said[0]
