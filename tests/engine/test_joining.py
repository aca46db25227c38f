"""Whatever happens to a repair, a rank that is alive can run code and join again."""

import os
import random
import signal
import time

import psutil
import pytest

from nbdist.errors import NbdistError
from nbdist.wire import messages as m
from tests.engine.driving import USE_EVERY_DESCRIPTOR, WORKERS, Ranks

pytestmark = pytest.mark.slow

IMPORTS = "import os, signal, time, nbdist, torch, torch.distributed as dist"
SETUP = f"""
{IMPORTS}
held = dict(world=dist.group.WORLD, everyone=dist.new_group(), pair=dist.new_group([1, 2]))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
None"""
# A new rank takes its groups from torch, and a new model would broadcast.
CHECK = f"""
{IMPORTS}
if "held" not in globals():
    made = [group for group in dist.distributed_c10d._world.pg_names]
    held = dict(zip(["world", "everyone", "pair"], [*made, dist.GroupMember.NON_GROUP_MEMBER]))
sums = [torch.tensor(rank + 1) for _ in held]
for total, group in zip(sums, held.values()):
    if group != dist.GroupMember.NON_GROUP_MEMBER: dist.all_reduce(total, group=group)
[total.item() for total in sums]"""
STEP = "model.zero_grad(); model(torch.ones(1) * rank).backward()\nmodel.module.weight.grad.item()"


@pytest.fixture(scope="module")
def started():
    ranks = Ranks(3)
    try:
        assert ranks.each(m.Leave()) == ranks.each(m.Leave()) == [m.Layout(group_count=0)] * 3
        ranks.repair()
        ranks.values(SETUP)
        yield ranks
    finally:
        ranks.cluster.close()


@pytest.fixture
def ranks(started):
    """After the test, one repair must bring back every group."""
    yield started
    started.repair()
    assert started.values(CHECK) == [[6, 6, 1], [6, 6, 5], [6, 6, 5]]


def new_model(ranks):
    ranks.values(f"{IMPORTS}\n{SETUP.splitlines()[-2]}\nNone")


def test_a_model_trains_on_after_joins_that_failed(ranks):
    new_model(ranks)
    layout = ranks.each(m.Leave())
    for absent in ranks.all:
        join = ranks.prepare_join()
        assert all(ranks.free([ranks.ask(rank, join) for rank in ranks.all if rank != absent]))
        assert ranks.each(m.Leave()) == layout
    assert not any(settled.notes for settled in ranks.repair())
    assert ranks.values(STEP) == [1, 1, 1]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_join_ends_when_the_store_is_gone_or_silent(ranks, fault):
    join = ranks.prepare_join()
    os.kill(ranks.cluster.members[0].pid, fault)
    assert all(ranks.free([ranks.ask(rank, join) for rank in (1, 2)]))
    if fault == signal.SIGSTOP:
        ranks.kill(0)
    ranks.until(lambda: 0 not in ranks.cluster.living())


# It dies in its n-th gloo group, after it has given its address and before it connects.
DIE_IN_THE_MESH = """
class Doomed(dist.Store):
    def __init__(self, store): super().__init__(); self.store = store
    def set(self, key, value): self.store.set(key, value)
    def get(self, *_): time.sleep(0.2); os._exit(1)
    wait = get
made, connect = [], dist.ProcessGroupGloo.__init__
def doomed(gloo, store, *args, **options):
    made.append(Doomed(store))
    connect(gloo, made[-1] if len(made) == {} else store, *args, **options)
dist.ProcessGroupGloo.__init__ = doomed
None"""


@pytest.mark.parametrize(("victim", "group"), [(0, 1), (2, 1), (1, 2), (2, 3)])
def test_a_join_ends_when_a_peer_dies_in_the_mesh(ranks, victim, group):
    ranks.values(DIE_IN_THE_MESH.format(group), [victim])
    join = ranks.prepare_join()
    asked = [ranks.ask(rank, join) for rank in ranks.all]
    ranks.until(lambda: victim not in ranks.cluster.living())
    ranks.free(
        asked
    )  # A rank that dials the dead one, and does not wait for its call, may succeed.
    assert len(ranks.cluster.living()) == 2


def test_deaths_and_aborts_at_any_moment_of_a_join(ranks):
    chance = random.Random(0)
    survivor = ranks.cluster.members[1].pid
    for _ in range(int(os.environ.get("NBDIST_TEST_JOINS", 6))):
        join = ranks.prepare_join()
        asked = [ranks.ask(rank, join) for rank in ranks.all]
        time.sleep(chance.uniform(0, 0.04))
        if victim := chance.choice([None, None, "0", "2"]):
            ranks.kill(int(victim))
        else:
            ranks.ask(chance.choice(ranks.all), m.Abort()).result()
        ranks.free(asked)
        ranks.each(m.Probe(), ranks.cluster.living())  # No abort is still on its way.
        assert len(ranks.cluster.living()) == 3 - bool(victim)
    assert ranks.cluster.members[1].pid == survivor


def test_with_no_groups_code_runs_and_collectives_fail(ranks):
    new_model(ranks)
    ranks.kill(2)
    join = ranks.prepare_join()
    assert all(ranks.free([ranks.ask(rank, join) for rank in (0, 2)]))
    where = "dist.is_initialized(), dist.get_rank(), nbdist.get_world_size(), dist.get_backend()"
    assert ranks.values(f"{IMPORTS}\n{where}") == [(True, rank, 3, "gloo") for rank in ranks.all]
    assert ranks.values("dist.get_rank(held['pair'])", [1]) == [0]
    for code in (
        "dist.all_reduce(torch.ones(1), async_op=True)",
        "dist.barrier()",
        "dist.isend(torch.ones(1), (rank + 1) % 3)",
        "dist.recv(torch.ones(1))",
        "dist.new_group()",
        "dist.broadcast_object_list([1])",
        "nbdist.all_reduce(1)",
    ):
        for failure in ranks.failures(code):
            assert failure.from_peer and "process groups are broken" in failure.message, code
    for failure in ranks.failures(STEP, [0, 1]):
        assert failure.from_peer and "process groups are broken" in failure.message
    assert not any(snapshot.traffic.collectives for snapshot in ranks.each(m.Probe()))
    assert ranks.each(m.Deliver(stamp=10**6)) == [m.Receipt()] * 3


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_with_no_descriptors_says_so_and_gives_up_its_values(ranks, rank):
    pids = [member.pid for member in ranks.cluster.members]
    ranks.values(f"{USE_EVERY_DESCRIPTOR}\nexhaust()", [rank])
    for spare in (0, 3, 6, 12):
        ranks.each(m.Leave())
        ranks.values(f"exhaust({spare})", [rank])
        with pytest.raises(NbdistError) as caught:
            join = ranks.prepare_join()
            asked = [ranks.ask(r, join) for r in ranks.all]
            asked[rank].exception()
            raise ranks.free(asked)[rank]
        assert "out of file descriptors" in str(caught.value).strip().splitlines()[-1]
    (state,) = ranks.values("exhaust()\ntorch.nn.Linear(3000, 3000).state_dict()", [rank])
    assert state["weight"].shape == (3000, 3000) and state["weight"].abs().min() < 1
    assert ranks.failures("1 / 0", [rank])[0].kind == "ZeroDivisionError"
    assert ranks.each(m.Probe(), [rank])
    ranks.values("files.clear()\nresource.setrlimit(resource.RLIMIT_NOFILE, limits)", [rank])
    assert [member.pid for member in ranks.cluster.members] == pids


def test_workers_do_not_keep_a_rank_waiting_in_the_store(ranks):
    ranks.values(WORKERS.format(None))
    for rank in (0, 1):
        (asked,) = ranks.start("dist.new_group()", [rank])
        ranks.until(lambda: ranks.each(m.Probe(), [rank])[0].blocked_in == "new_group")  # noqa: B023
        ranks.free([asked])
        assert asked.result().failure.from_peer
        ranks.repair()
    assert ranks.values("len(list(loader)), globals().pop('loader') and 0") == [(4, 0)] * 3


def test_a_rank_dies_and_its_worker_lives_on_with_its_sockets(ranks):
    code = "worker = os.fork()\nif not worker: os.setsid(); time.sleep(600); os._exit(0)\nworker"
    worker = psutil.Process(*ranks.values(code, [0]))
    ranks.until(lambda: os.getsid(worker.pid) == worker.pid)
    asked = ranks.start("dist.barrier()", [1]) + ranks.start("dist.new_group()", [2])
    ranks.until(lambda: all(snapshot.blocked_in for snapshot in ranks.each(m.Probe(), [1, 2])))
    ranks.kill(0)
    ranks.free(asked)
    assert all(answer.result().failure.from_peer for answer in asked)
    ranks.repair()
    worker.kill()


def test_repairs_leave_no_descriptors_or_threads_behind(ranks):
    process = psutil.Process(ranks.cluster.members[1].pid)
    ranks.repair()
    before = process.num_fds(), process.num_threads()
    for _ in range(5):
        join = ranks.prepare_join()
        ranks.free([ranks.ask(rank, join) for rank in (0, 1)])
        ranks.repair()
    ranks.until(lambda: process.num_fds() <= before[0] and process.num_threads() <= before[1])


def test_one_long_call_into_torch_is_not_a_wait(ranks):
    code = """
work = dist.irecv(torch.ones(1), 2)
x = torch.ones(1000, 1000, requires_grad=True)
loss = 0
for _ in range(20): loss = loss + (x @ x).sum()
loss.backward()"""
    (done,) = ranks.start(code, [1])
    seen = []
    while not done.done():
        (snapshot,) = ranks.each(m.Probe(), [1])
        if snapshot.stack and snapshot.stack[-1].function == "_engine_run_backward":
            seen.append(snapshot.blocked_in)
        time.sleep(0.02)
    assert not done.result().failure and seen[-1] is None
