"""The deadlock watch and the repair, beside code that is correct but unusual."""

import shutil
from pathlib import Path

import pytest

from tests.engine.driving import USE_EVERY_DESCRIPTOR, WORKERS

pytestmark = pytest.mark.slow  # Most wait for long enough that the watch could go wrong.

SETUP = """%%prun
import ctypes, functools, os, time, numpy
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel as DDP
def total(group):
    x = torch.tensor(rank + 1)
    dist.all_reduce(x, group=group)
    return x.item()
"""


@pytest.fixture(scope="module")
def kernel(kernel):
    kernel.run(SETUP)
    return kernel


def repair(kernel):
    return kernel.run("%%prun\nif rank: dist.barrier()", "DeadlockError")


def test_groups_work_after_a_repair_wherever_they_are_held(kernel):
    kernel.run("""%%prun
class Holder: group = dist.new_group()
in_a_set, as_a_key, bound = {dist.new_group()}, {dist.new_group(): 1}, functools.partial(total, dist.new_group())
def by_default(group=dist.new_group()): return total(group)
os.held_by_a_frozen_module = dist.new_group()
def totals():
    groups = Holder.group, Holder().group, *in_a_set, *as_a_key, os.held_by_a_frozen_module
    return {*map(total, groups), bound(), by_default()}
for _ in range(20): totals()""")
    for _ in range(2):
        repair(kernel)
        assert kernel.ranks("totals()") == [{3}, {3}]


@pytest.mark.parametrize("static", [False, True])
def test_a_communication_hook_follows_its_group(kernel, static):
    step = (
        "model.zero_grad(); model(torch.ones(1) * rank).backward()\nmodel.module.weight.grad.item()"
    )
    kernel.run(f"""%%prun
model = DDP(torch.nn.Linear(1, 1), static_graph={static})
model.register_comm_hook(dist.group.WORLD, default_hooks.fp16_compress_hook)
{step}""")
    for _ in range(2):
        kernel.run(f"%%prun\nif rank: 1 / 0\n{step}", "RankError")
        assert kernel.ranks(step) == [0.5, 0.5]


@pytest.mark.parametrize("use", ["total(hidden[0])", "dist.broadcast(torch.ones(1), 0, hidden[0])"])
def test_a_group_that_cannot_be_reached_says_so(kernel, use):
    kernel.run("%%prun\nhidden = numpy.array([dist.new_group()])")
    repair(kernel)
    assert "from before the pool's last repair" in kernel.run(f"%%prun\n{use}", "RankError").text
    assert kernel.ranks("del hidden\ntotal(None)") == [3, 3]


def test_a_model_that_cannot_be_checked_gets_a_note(kernel):
    kernel.run("%%prun\nshell = DDP(torch.nn.Linear(1, 1)).to('meta')")
    assert "`shell` could not be compared" in kernel.run("%%prun\n1 / 0", "RankError").text
    repair(kernel)
    assert kernel.ranks("del shell\ntotal(None)") == [3, 3]


def test_a_rank_with_no_descriptors_costs_only_the_collectives_until_it_is_mended(kernel):
    kernel.run(f"%%prun\nkept = rank + 5\n{USE_EVERY_DESCRIPTOR}")
    kernel.run("%%prun --ranks 1\nexhaust()")
    assert "out of file descriptors" in repair(kernel).text
    assert kernel.ranks("kept", "--ranks 0") == [5] and kernel.ranks("kept") == [5, 6]
    assert "out of file descriptors" in kernel.run("%%prun\ntotal(None)", "RankError").text
    kernel.run("%%prun\nfiles.clear(); resource.setrlimit(resource.RLIMIT_NOFILE, limits)")
    assert kernel.ranks("kept, total(None)") == [(5, 3), (6, 3)]


@pytest.mark.parametrize("failing", [0, 1])
def test_a_rank_in_new_group_is_freed_beside_loader_workers(kernel, failing):
    kernel.run(f"%%prun{WORKERS.format(None)}")
    cell = kernel.run(f"%%prun\nif rank == {failing}: 1 / 0\ndist.new_group()", "RankError")
    assert f"rank {1 - failing} was only waiting" in cell.traceback
    assert kernel.ranks("len(list(globals().pop('loader'))), total(None)") == [(4, 3)] * 2


def test_an_abort_that_never_ends_is_left_behind(kernel):
    kernel.run("""%%prun --ranks 1
import threading
from nbdist.engine.groups import c10d, membership
gate, real = threading.Event(), (c10d.aborts, membership._LEAVE_SECONDS)
c10d.aborts, membership._LEAVE_SECONDS = lambda group: [*real[0](group), gate.wait], 1""")
    assert "group of rank 1 did not close within 1 s" in repair(kernel).text
    kernel.run("%%prun --ranks 1\nc10d.aborts, membership._LEAVE_SECONDS = real; gate.set()")
    assert kernel.ranks("total(None)") == [3, 3]


@pytest.mark.parametrize(
    "error",
    [
        "RuntimeError('Connection closed by the dataset server')",
        "RuntimeError('[gloo/transport/tcp/pair.cc:1] Connection closed by peer')",
        "dist.DistNetworkError('Failed to recv')",
    ],
)
def test_an_error_that_only_sounds_like_a_peers_is_shown(kernel, error):
    cell = kernel.run(f"%%prun\nif rank: raise {error}\ndist.barrier()", "RankError")
    assert cell.traceback.startswith("RankError: rank 1 raised")


def test_a_peers_error_stays_an_echo_when_it_is_quoted(kernel):
    code = """
if rank: os._exit(1)
try: dist.barrier()
except RuntimeError as error: raise RuntimeError(f"the step failed: {error}")"""
    assert "the step failed" not in kernel.run(f"%%prun{code}", "RankDiedError").text
    kernel.run(SETUP)


OVERLAP = """
x, y = torch.tensor(rank + 1), torch.tensor(rank + 1)
done = dist.barrier(async_op=True); done.wait()
layer, batch, end = torch.nn.Linear(1000, 1000), torch.ones(1000, 1000), time.time() + 6
if rank == 0:
    work = {post}
    {compute}
    dist.send(x, 1, tag=1); work.wait()
else:
    dist.recv(x, 0, tag=1); {match}
x.item(), y.item()"""


@pytest.mark.parametrize(
    ("post", "compute", "match", "result"),
    [
        ("dist.irecv(y, 1)", "while time.time() < end: layer(batch)", "dist.send(y, 0)", 2),
        ("dist.isend(y, 1)", "time.sleep(2); done.wait()", "dist.recv(y, 0)", 1),
        ("dist.all_reduce(y, async_op=True)", "time.sleep(2); done.wait()", "dist.all_reduce(y)", 3),
    ],
)  # fmt: skip
def test_computing_beside_an_unmatched_call_is_no_deadlock(kernel, post, compute, match, result):
    code = OVERLAP.format(post=post, compute=compute, match=match)
    assert kernel.ranks(code) == [(1, result)] * 2


def test_waiting_for_it_too_early_is_one(kernel):
    code = OVERLAP.format(post="dist.irecv(y, 1)", compute="layer(batch); work.wait()", match="")
    assert "rank 0 waits in recv" in kernel.run(f"%%prun{code}", "DeadlockError").traceback


def test_the_pool_outlives_its_temporary_folder(kernel):
    folder = Path(kernel.eval("pool._cluster.folder"))
    shutil.rmtree(folder)
    cell = kernel.run("%%prun\nif rank: ctypes.string_at(0)", "RankDiedError")
    assert "rank 1 died (cell line 2): SIGSEGV" in cell.traceback, cell.text
    code = "sum(torch.utils.data.DataLoader(range(4), num_workers=1)).item(), nbdist.all_reduce(1)"
    assert kernel.ranks(code) == [(6, 2)] * 2
    assert folder.stat().st_mode & 0o777 == 0o700
    assert kernel.eval("pool.client[:].apply_sync(abs, -1)") == [1, 1]


CHATTER = """%%prun
import contextlib, threading
beside, done, model = dist.new_group(), threading.Event(), DDP(torch.nn.Linear(1, 1))
started = threading.Event()
def chatter():
    while not done.wait({pause} * (rank + 1)):
        with contextlib.suppress(Exception): total(beside); started.set()
threading.Thread(target=chatter, daemon=True).start()
started.wait()"""


@pytest.mark.parametrize("pause", [0.001, 0.05])
def test_a_thread_that_keeps_communicating_hides_no_deadlock_and_is_none(new_kernel, pause):
    kernel = new_kernel()
    kernel.run("import torch, torch.distributed as dist\n%nbdist start --cpus 2")
    kernel.run(SETUP)
    kernel.run(CHATTER.format(pause=pause))
    for _ in range(10):
        assert not kernel.run("%%prun\ntotal(None);").stderr
    kernel.run("%%prun\nif rank: 1 / 0\nmodel(torch.ones(1)).backward()", "RankError")
    repair(kernel)
    assert kernel.ranks("total(None)") == [3, 3]


def test_a_thread_that_outlives_a_failed_cell_is_named(kernel):
    start = """%%prun
import threading
gate = threading.Event()
def later(): gate.wait()
if rank: 1 / 0
threading.Thread(target=later, daemon=True).start()"""
    assert "running `later` on rank 0" in kernel.run(start, "RankError").stderr
    assert "thread" not in kernel.run("%%prun\ngate.set(); 1 / 0", "RankError").stderr


def test_training_in_a_thread_goes_on_between_cells(kernel):
    start = """%%prun
import concurrent.futures, threading
model, gate = DDP(torch.nn.Linear(1, 1)), threading.Event()
def train():
    for step in range(4):
        if rank and step == 3: gate.wait()
        model(torch.ones(1)).backward()
        if step == 2: warm.set()
warm, workers = threading.Event(), concurrent.futures.ThreadPoolExecutor()
trained = workers.submit(train)
warm.wait();"""
    kernel.run(SETUP)
    assert not kernel.run(start).stderr
    for _ in range(5):
        assert not kernel.run("%%prun\npass").stderr
    kernel.run("%%prun\ngate.set(); trained.result(); workers.shutdown()")
