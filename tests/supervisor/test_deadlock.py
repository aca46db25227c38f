from nbdist.supervisor.deadlock import describe, mixed_up, waits
from nbdist.supervisor.repair import merge_layouts
from nbdist.supervisor.replicas import diverged
from nbdist.wire.messages import Checksums, Layout
from nbdist.wire.traffic import ANYONE, GroupSpec, Operation, Snapshot, Traffic


def at(count, blocked_in=None, operation=None, **messages):
    operations = (Operation("0", count, *operation, finished=False),) if operation else ()
    traffic = Traffic({"0": (0, 1, 2)}, {"0": count}, **messages)
    return Snapshot(traffic, operations, blocked_in=blocked_in)


def peers(*snapshots):
    found = waits(dict(enumerate(snapshots)), range(len(snapshots)))
    return {rank: set(wait.peers) for rank, wait in found.items()}


def test_a_blocked_rank_waits_for_those_that_are_behind():
    assert peers(at(2, "barrier"), at(2, "barrier"), at(1)) == {0: {2}, 1: {2}}


def test_a_rank_that_is_ahead_but_working_waits_for_nobody():
    assert peers(at(2), at(1), at(1)) == {}


def test_ranks_inside_one_long_collective_wait_for_nobody():
    assert peers(*[at(1, "all_reduce", ("all_reduce", 9))] * 3) == {}


def test_different_collectives_wait_for_each_other():
    same = at(1, "all_reduce", ("all_reduce", 9))
    assert peers(at(1, "broadcast", ("broadcast", 9)), same, same) == {0: {1, 2}, 1: {0}, 2: {0}}


def test_a_receive_waits_only_until_its_message_is_sent():
    receiver = at(0, "recv", received={("0", 1, 0): 1})
    assert peers(receiver, at(0), at(0)) == {0: {1}}
    assert peers(receiver, at(0, "send", sent={("0", 0, 0): 1}), at(0)) == {}


def test_a_receive_from_anyone_matches_any_send():
    receiver = at(0, "recv", received={("0", ANYONE, 0): 1})
    assert peers(receiver, at(0), at(0)) == {0: {1, 2}}
    assert peers(receiver, at(0), at(0, "send", sent={("0", 0, 0): 1})) == {}


def test_the_description_tells_finished_ranks_from_idle_ones():
    found = waits({0: at(1, "barrier"), 1: at(0), 2: at(0)}, [0])
    assert describe(found, finished=[1]) == (
        "rank 0 waits in barrier; rank 1 finished the cell without it; rank 2 did not run the cell"
    )


def test_collectives_that_ended_are_compared_where_the_ranks_still_have_both():
    def did(*sizes, first=1):
        done = (Operation("0", n, "all_reduce", size, True) for n, size in enumerate(sizes, first))
        return Snapshot(operations=tuple(done))

    assert mixed_up({0: did(1, 2), 1: did(2, 3, first=2)}) == ""
    assert mixed_up({0: did(1, 2), 1: did(1, 4), 2: did(1, 4)}).startswith(
        "rank 0 called all_reduce of 2 elements; ranks 1-2 called all_reduce of 4 elements."
    )


def test_only_groups_that_all_surviving_members_made_are_rebuilt():
    whole, half = GroupSpec("1", (0, 2), "gloo"), GroupSpec("2", (0, 1), "gloo")
    assert merge_layouts({0: Layout((whole, half), 3), 1: Layout((), 2)}) == Layout((whole,), 3)


def test_diverged_replicas_are_mended_from_the_majority():
    odd, same = (Checksums({"m": b"", "opt": own}) for own in (b"odd", b"same"))
    (note,) = diverged({0: {"m": odd}, 1: {"m": same}, 2: {"m": same}}, by_look=False)
    assert "of `opt` now differ" in note and note.endswith("nbdist.resync(m, opt, src=1)")
