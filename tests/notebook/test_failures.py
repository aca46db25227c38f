"""Every kind of failure, in a real kernel, under models that must go on training."""

import psutil
import pytest

RANKS = 3

SETUP = """%%prun
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
def network(): return torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 3))
ddp = torch.nn.parallel.DistributedDataParallel(network(), bucket_cap_mb=1e-5)
mesh = init_device_mesh("cpu", (world_size,))
sharded = network()
for part in (sharded[0], sharded):
    fully_shard(part, mesh=mesh)
ddp_opt, sharded_opt = (torch.optim.SGD(m.parameters(), lr=0.01, momentum=0.5) for m in (ddp, sharded))
pair = dist.new_group([0, 2])
nested = {"groups": (pair, [dist.group.WORLD])}
def step(model, optimizer, fail_in_backward=False):
    optimizer.zero_grad()
    x = torch.full((2, 4), rank + 1.0, requires_grad=True)
    if fail_in_backward:
        x.register_hook(lambda _: 1 / 0)
    model(x).square().mean().backward()
    optimizer.step()
identities = id(ddp), id(sharded), id(ddp_opt)
"""

CHECK = """
before = ddp.module[0].weight.clone(), sharded[0].weight.full_tensor()
step(ddp, ddp_opt); step(sharded, sharded_opt)
total, of_pair = torch.tensor(rank + 1), torch.tensor(rank + 1)
dist.all_reduce(total, group=nested["groups"][1][0])
if rank != 1:
    dist.all_reduce(of_pair, group=pair); dist.barrier(nested["groups"][0])
after = ddp.module[0].weight, sharded[0].weight.full_tensor()
trained = not any(map(torch.equal, before, after)) and identities == (id(ddp), id(sharded), id(ddp_opt))
total.item(), of_pair.item(), trained, after[0].tolist(), after[1].tolist()
"""

HOLD_THE_GIL = "import ctypes; print('in native code'); ctypes.PyDLL(None).system(b'sleep {}')"


@pytest.fixture(scope="module")
def set_up(kernel):
    kernel.run("import os, sys, time")
    kernel.run(SETUP)


@pytest.fixture
def training(kernel, set_up):
    """The kernel. After the test, the same models and groups must still work."""
    yield kernel
    results = kernel.ranks(CHECK)
    assert [result[:3] for result in results] == [(6, 4, True), (6, 2, True), (6, 4, True)]
    assert results[0][3:] == results[1][3:] == results[2][3:]


def repairs(kernel):
    return kernel.eval("pool._dispatcher.supervisor.machine.repair.count")


def wait_for_file(name):
    return f"while not os.path.exists({name!r}): time.sleep(0.01)"


@pytest.mark.parametrize(
    "wait", ["dist.barrier()", "step(ddp, ddp_opt)", "step(sharded, sharded_opt)"]
)
def test_one_ranks_error_is_the_headline(training, wait):
    cell = training.run(f"%%prun\nif rank == 1: raise ValueError('mine')\n{wait}", "RankError")
    assert cell.traceback.startswith("RankError: rank 1 raised ValueError: mine")
    assert cell.traceback.endswith("ranks 0,2 were only waiting, and were stopped.")
    assert "gloo" not in cell.text


@pytest.mark.parametrize("model", ["ddp", "sharded"])
@pytest.mark.parametrize("who", ["rank == 2", "True"])
def test_an_error_in_the_middle_of_backward(training, model, who):
    cell = training.run(f"%%prun\nstep({model}, {model}_opt, {who})", "RankError")
    assert "ZeroDivisionError" in cell.traceback
    if "now differ" in cell.text:  # The others had all the gradients, and stepped.
        training.run("%%prun\nnbdist.resync(ddp, ddp_opt)")


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("", "x = 1\nif rank != 1: dist.all_reduce(torch.ones(1))", "ranks 0,2 wait in all_reduce (cell line 3); rank 1 finished the cell without it"),
        ("--ranks 0", "dist.barrier()", "rank 0 waits in barrier (cell line 2); ranks 1-2 did not run the cell"),
        ("", "x = torch.ones(1)\ndist.all_reduce(x) if rank else dist.broadcast(x, 1)", "rank 0 waits in broadcast (cell line 3); ranks 1-2 wait in all_reduce"),
        ("", "dist.barrier(pair if rank == 0 else None)", "wait in barrier"),
        ("", "if rank: dist.new_group([0, 1, 2])", "ranks 1-2 wait in new_group"),
        ("", "if rank == 0: dist.recv(torch.ones(1), 1)", "rank 0 waits in recv (cell line 2); rank 1 finished"),
        ("", "if rank == 0: dist.recv(torch.ones(1))", "rank 0 waits in recv"),
        ("", "if rank < 2: dist.send(torch.ones(1), 1 - rank)", "ranks 0-1 wait in send"),
        ("", "if rank: dist.all_reduce(torch.ones(1), async_op=True).wait()", "ranks 1-2 wait in all_reduce"),
        ("", "dist.broadcast(torch.ones(1), src=rank)", "rank 1 waits in broadcast with root 1 (cell line 2)"),
        ("", "import concurrent.futures as f\nwith f.ThreadPoolExecutor() as e: rank or e.submit(dist.barrier).result()", "rank 0 waits in barrier"),
        ("", "if rank: step(ddp, ddp_opt)", "rank 0 finished the cell without it"),
    ],
)  # fmt: skip
def test_deadlocks_are_named(training, flags, code, message):
    cell = training.run(f"%%prun {flags}\n{code}", "DeadlockError")
    assert message in cell.traceback and "frame #" not in cell.text


def test_a_ranks_own_keyboard_interrupt_is_its_error(training):
    cell = training.run("%%prun\nif not rank: raise KeyboardInterrupt\ndist.barrier()", "RankError")
    assert "rank 0 raised KeyboardInterrupt" in cell.traceback


def test_a_failure_while_only_some_ranks_have_rearranged_their_buckets(training):
    training.run("""%%prun
layers = [torch.nn.Linear(4, 300), torch.nn.Linear(300, 300), torch.nn.Linear(300, 2)]
young = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers), bucket_cap_mb=0.001)
young_opt = torch.optim.SGD(young.parameters(), lr=0.01)
step(young, young_opt)""")
    training.run("%%prun\nif rank == 2: 1 / 0\nstep(young, young_opt)", "RankError")
    sums = training.ranks("step(young, young_opt)\n[p.sum().item() for p in young.parameters()]")
    assert sums[0] == sums[1] == sums[2]


def test_functions_fail_like_cells(training):
    training.run("""
def fail(local_rank):
    if local_rank == 2: raise KeyError("k")
    dist.barrier()
try: pool.run(fail)
except nbdist.RankError as error: caught = error.ranks, repr(error.__cause__)""")
    assert training.eval("caught") == ([2], "KeyError('k')")
    training.run("pool.options(ranks=[1]).run(fail)", "DeadlockError")
    training.run("pool.options(timeout=0.1).run(lambda _: time.sleep(600))", "TimeLimitError")


@pytest.mark.parametrize(
    "stale",
    [
        "dist.all_reduce(torch.tensor(100), async_op=True)",
        "sent = dist.isend(torch.ones(1), 1)",
        "dist.new_group([1])",
    ],
)
def test_what_a_finished_cell_left_unmatched_never_pairs(training, stale):
    assert "never matched" in training.run(f"%%prun\nif rank == 0: {stale}").text


def test_an_error_that_leaves_nobody_waiting_costs_no_repair(training):
    before = repairs(training)
    cell = training.run("%%prun\nstep(ddp, ddp_opt)\nmissing", "RankError")
    assert cell.traceback.count("NameError") == 1 and "ranks 0-2" in cell.traceback
    assert "SystemExit: 3" in training.run("%%prun\nsys.exit(3)", "RankError").traceback
    assert repairs(training) == before


def test_the_stop_button_drops_only_the_cell_that_waits(training):
    training.run("first = pool.submit(lambda r: dist.barrier() if r else time.sleep(600))")
    training.run("second = pool.submit(print, 'never')")
    cell = training.start("%%prun\nprint('never')")
    training.until(lambda: "queued" in cell.text)
    training.interrupt()
    assert "dropped before it started" in training.finish(cell, "KeyboardInterrupt").traceback
    assert training.eval("(repr(first), repr(second))") == ("<Job running>", "<Job queued>")
    training.run("%nbdist interrupt")
    assert (
        training.eval("[type(j.exception()).__name__ for j in (first, second)]")
        == ["KeyboardInterrupt"] * 2
    )
    assert "never" not in cell.stdout


def test_the_stop_button_reaches_into_a_collective(training):
    cell = training.start("%%prun\nprint('go')\nwhile rank == 0: pass\ndist.barrier()")
    training.until(lambda: "go" in cell.stdout)
    training.interrupt()
    assert "nbdist/" not in training.finish(cell, "KeyboardInterrupt").traceback


def test_timeout_and_the_interrupt_command(training):
    stall = "time.sleep(600) if rank else dist.barrier()"
    assert (
        "time limit"
        in training.run(f"%%prun --timeout 0.2\n{stall}", "KeyboardInterrupt").traceback
    )
    background = training.run(f"%%prun --background\nprint('go')\n{stall}")
    training.until(lambda: "go" in background.stdout)
    training.run("%nbdist interrupt")
    training.until(lambda: "KeyboardInterrupt" in background.text)


def test_replicas_that_differ_are_reported_with_the_line_that_mends_them(training):
    cell = training.run(
        "%%prun\nif rank == 0:\n    ddp.module[0].bias.data += 1\n    1 / 0", "RankError"
    )
    line = cell.text.partition("import nbdist; ")[2].splitlines()[0]
    assert line == "nbdist.resync(ddp, ddp_opt, src=1)"
    training.run(f"%%prun\n{line}")
    assert "differ" not in training.run("%%prun\n1 / 0", "RankError").text


def test_a_working_rank_is_left_alone_while_the_error_shows(training):
    cell = training.start(f"""%%prun
if rank == 0: raise ValueError("early")
if rank == 1:
    {wait_for_file("shown")}
    saved = True
dist.barrier()""")
    training.until(lambda: "rank 0 raised ValueError: early" in cell.text)
    (training.folder / "shown").touch()
    training.finish(cell, "RankError")
    assert training.ranks("saved", "--ranks 1") == [True]


def test_slow_ranks_are_no_deadlock_and_the_status_says_who_waits(training):
    before = repairs(training)
    cell = training.start(f"""%%prun
if rank == 2:
    {HOLD_THE_GIL.format(1.5)}
    {wait_for_file("released")}
dist.barrier()
large = torch.ones(60_000_000)
dist.send(large, 1) if rank == 0 else dist.recv(large, 0) if rank == 1 else None
dist.all_reduce(large)
del large""")
    training.until(lambda: "ranks 0-1 waiting in barrier for rank 2" in cell.text)
    (training.folder / "released").touch()
    training.finish(cell)
    assert repairs(training) == before


def test_stacks_are_merged(training):
    job = training.run(
        f"%%prun --background\nprint('go', rank)\n{wait_for_file('seen')}"
        + " if rank else dist.barrier()"
    )
    training.until(lambda: job.stdout.count("go") == 3)
    stacks = training.run("%nbdist stacks").stdout
    assert "Cell In[" in stacks and "nbdist/" not in stacks
    training.run("%nbdist interrupt")
    assert training.run("%nbdist stacks").stdout == "ranks 0-2:\n  idle\n"


def test_prompts_come_one_rank_at_a_time(training):
    cell = training.start("%%prun --ranks 0,1 --out replies\ninput('name? ')")
    prompts = {training.answer(reply): reply for reply in "ab"}
    training.finish(cell)
    assert training.eval("list(replies)") == [prompts["[0] name? "], prompts["[1] name? "]]


def test_a_rank_paused_in_the_debugger_is_no_deadlock(training):
    cell = training.start("%%prun\nif rank == 1: breakpoint()\ndist.barrier()")
    training.until(lambda: "waiting in barrier for rank 1" in cell.text)
    assert [training.answer("p rank + 41"), training.answer("c")] == ["[1] (Pdb) "] * 2
    assert "[1] 42" in training.finish(cell).stdout


def test_post_mortem_until_the_next_cell(training):
    code = "import weakref\ndef f():\n    global watch\n    held = torch.tensor(rank + 40)\n    watch = weakref.ref(held)\n    1 / (rank - 2)\nf()"
    training.run(f"%%prun\n{code}", "RankError")
    cell = training.start("%nbdist debug")
    assert [training.answer("p held.item()"), training.answer("q")] == ["[2] (Pdb) "] * 2
    assert "[2] 42" in training.finish(cell).stdout
    assert training.ranks("watch() is None") == [True] * 3
    training.run("%nbdist debug", "UsageError")


# From here on ranks are replaced, so the models above are gone.


@pytest.mark.parametrize(
    ("death", "message"),
    [
        ("import ctypes; ctypes.string_at(0)", "(cell line 2): SIGSEGV (11); native code crashed"),
        ("os.kill(os.getpid(), 9)", "SIGKILL (9); most likely the system ran out of memory"),
        ("os._exit(7)", "exited with code 7"),
    ],
)
def test_a_dead_rank_is_reported_and_replaced(kernel, set_up, death, message):
    pids = kernel.ranks("mine = rank\nos.getpid()")
    cell = kernel.run(
        f"%%prun\nif rank == 0: print('last words'); {death}\ndist.barrier()", "RankDiedError"
    )
    for part in ("rank 0 died", message, "last words", "variables are gone"):
        assert part in cell.traceback
    now = kernel.ranks("x = torch.tensor(rank)\ndist.all_reduce(x)\nos.getpid(), x.item()")
    assert [(pid in pids, total) for pid, total in now] == [(False, 3), (True, 3), (True, 3)]
    assert kernel.ranks("mine", "--ranks 1,2") == [1, 2]


def test_mismatched_sizes(kernel, set_up):
    cell = kernel.run("%%prun\ndist.all_reduce(torch.ones(1 + 1000 * rank))", "RankDiedError")
    assert "tensors of different sizes" in cell.traceback


def test_a_replaced_rank_gets_only_untouched_names(kernel, set_up):
    kernel.run("untouched, changed, assigned = [1], [1], 1")
    kernel.run("%%prun\nuntouched; changed.append(2); assigned += 1")
    kernel.run("%%prun --ranks 1\nos._exit(1)", "RankDiedError")
    assert kernel.ranks("untouched") == [[1]] * 3
    for name in ("changed", "assigned"):
        traceback = kernel.run(f"%%prun\n{name}", "RankError").traceback
        assert traceback.startswith("RankError: rank 1") and "was replaced" in traceback
    assert kernel.ranks("assigned = 5\nchanged, assigned", "--push changed") == [([1], 5)] * 3


def test_a_survivor_restores_the_model_and_optimizer(kernel, set_up):
    kernel.run("""
from torch.nn.parallel import DistributedDataParallel
def Net(): return torch.nn.Linear(4, 1)
def train():
    optimizer.zero_grad(); model(torch.ones(4) * rank).sum().backward(); optimizer.step()
    return model.module.weight.tolist(), optimizer.state[model.module.weight]["step"].item()""")
    kernel.run(
        "%%prun\nmodel = DistributedDataParallel(Net())\noptimizer = torch.optim.Adam(model.parameters())\ntrain()"
    )
    kernel.run("%%prun\nif rank == 2: os.abort()\ntrain()", "RankDiedError")
    kernel.run("""%%prun
if rank == 2:
    net = Net()
    optimizer = torch.optim.Adam(net.parameters())
else:
    net = model.module
nbdist.resync(net, optimizer, src=0)
model = DistributedDataParallel(net)""")
    first, *others = kernel.ranks("train()")
    assert others == [first, first] and first[1] == 2


def test_a_rank_that_died_while_idle_is_reported_by_the_next_cell(kernel, set_up):
    kernel.run("""
member = pool._cluster.members[1]
count = member.replacements
os.kill(member.pid, 9)
while member.replacements == count: time.sleep(0.01)""")
    assert "Nothing was run" in kernel.run("%%prun\npass", "RankDiedError").traceback
    assert kernel.ranks("dist.barrier(); rank") == [0, 1, 2]


def test_only_an_interrupt_after_the_warning_replaces_a_stuck_rank(kernel, set_up):
    pids = kernel.ranks("os.getpid()")
    cell = kernel.start(f"%%prun\nif rank == 1: {HOLD_THE_GIL.format(600)}\ndist.barrier()")
    kernel.until(lambda: "in native code" in cell.stdout)
    kernel.interrupt()
    kernel.interrupt()
    kernel.until(lambda: "rank 1 is stuck in native code" in cell.text)
    assert all(map(psutil.pid_exists, pids))
    kernel.interrupt()
    assert "rank 1 was stuck and is replaced" in kernel.finish(cell, "KeyboardInterrupt").traceback
    assert [pid in pids for pid in kernel.ranks("dist.barrier(); os.getpid()")] == [
        True,
        False,
        True,
    ]


def test_a_timeout_frees_the_notebook_from_a_stuck_rank(kernel, set_up):
    cell = kernel.run(
        f"%%prun --ranks 2 --timeout 1\n{HOLD_THE_GIL.format(600)}", "KeyboardInterrupt"
    )
    assert "rank 2 has not stopped yet" in cell.traceback
    kernel.run("%nbdist interrupt")
    assert kernel.ranks("dist.barrier(); rank") == [0, 1, 2]


def test_the_controllers_death_is_an_error_and_restart_works(kernel, set_up):
    controller = kernel.eval("pool._cluster.controller.pid")
    cell = kernel.start("%%prun\nprint('go'); time.sleep(600)")
    kernel.until(lambda: "go" in cell.stdout)
    psutil.Process(controller).kill()
    for failed in (kernel.finish(cell, "NbdistError"), kernel.run("%%prun\npass", "NbdistError")):
        assert "the controller died" in failed.traceback and "%nbdist restart" in failed.traceback
    kernel.run("%nbdist restart")
    assert kernel.ranks("dist.barrier(); rank") == [0, 1, 2]
