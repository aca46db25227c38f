"""A map's item and a solo call are a world of one, and leave the pool's world as it was."""

import pytest

SETUP = """
import copy, os, queue, threading
from torch.nn.parallel import DistributedDataParallel as DDP
def one_weight():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    return model
def train(model, target):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    optimizer.zero_grad()
    (model(torch.ones(1)) - target).square().sum().backward()
    optimizer.step()
    return next(model.parameters()).item()
def total(value, group=None):
    dist.all_reduce(x := torch.tensor(value), group=group)
    return x.item()
def place(*_):
    names = "RANK WORLD_SIZE LOCAL_WORLD_SIZE LOCAL_RANK".split()
    ours = nbdist.get_rank(), nbdist.get_local_rank(), nbdist.get_world_size()
    return dist.get_rank(), dist.get_world_size(), total(1), [int(os.environ[n]) for n in names], ours
"""


@pytest.fixture(scope="module")
def kernel(kernel):
    kernel.run(SETUP)
    return kernel


def test_each_way_in_gives_a_world_of_one_and_the_next_call_is_distributed(kernel):
    alone = [(0, 1, 1, [0, 1, 1, r], (r, r, 2)) for r in (0, 1)]
    together = [(r, 2, 2, [r, 2, 2, r], (r, r, 2)) for r in (0, 1)]
    assert kernel.ranks("place()", "--solo") == alone
    assert kernel.ranks("rank, world_size", "--solo") == [(0, 2), (1, 2)]
    kernel.run("solo, last = pool.options(solo=True), pool.options(ranks=1)")
    assert kernel.eval("list(solo.options(timeout=60).submit(place).result())") == alone
    assert kernel.eval("list(last.map(place, [0]))") == alone[1:]
    assert kernel.eval("last.map_combine(place, list, number_of_batches=1)") == alone[1:]
    assert kernel.eval("list(solo.options(solo=False).run(place))") == together
    kernel.run("%%prun --solo --timeout 0.1\nthreading.Event().wait()", "KeyboardInterrupt")
    assert kernel.ranks("place()") == together


def test_trials_in_ddp_train_alone_beside_a_model_of_the_pool(kernel):
    assert kernel.ranks("shared = DDP(one_weight())\ntrain(shared, 2 * rank)") == [1, 1]
    assert kernel.eval("list(pool.map(lambda t: train(DDP(one_weight()), t), [0, 10]))") == [0, 10]
    copies = "list(pool.map(lambda t: train(copy.deepcopy(shared), t), [0, 10, 20]))"
    assert kernel.eval(copies) == [0, 10, 20]
    assert kernel.ranks("train(shared, 4 * rank)") == [2, 2]


def test_a_ddp_model_of_the_pool_predicts_alone_and_training_it_is_told(kernel):
    kernel.run("%%prun\nshared = DDP(one_weight())")
    kernel.run("%%prun\nnormed = DDP(torch.nn.BatchNorm1d(1, eps=1e-9)).eval()")
    cell = kernel.run("print(list(pool.map(lambda x: normed(torch.tensor([[x]])).item(), [3.0])))")
    assert cell.text.strip() == "[3.0]"
    cell = kernel.run("%%prun --solo --out got\ntrain(shared, rank)")
    assert kernel.eval("list(got)") == [0, 1] and "replicas now differ" in cell.stderr


def test_a_solo_model_lives_through_failures_and_repairs(kernel):
    code = """
from torch.distributed.tensor import DTensor, Partial, init_device_mesh
own, mesh, sub = DDP(one_weight()), init_device_mesh("cpu", (1,)), dist.new_group()
hook = own.module.weight.register_hook(lambda _: 1 / 0)
train(own, 1)"""
    kernel.run(f"%%prun --solo{code}", "RankError")
    kernel.run("%%prun --ranks 0\ndist.barrier()", "DeadlockError")
    partial = "DTensor.from_local(torch.tensor(rank), mesh, [Partial()]).full_tensor().item()"
    code = f"hook.remove()\ntrain(own, rank), total(rank, sub), {partial}"
    assert kernel.ranks(code, "--solo") == [(0, 0, 0), (1, 1, 1)]
    assert kernel.ranks("total(1, dist.new_group())") == [2, 2]


@pytest.mark.parametrize(
    "use", ["total(1, group)", "group.allreduce([torch.ones(1)]).wait()", "nbdist.barrier()"]
)
def test_the_pools_groups_are_refused(kernel, use):
    kernel.run("%%prun\ngroup = dist.new_group()")
    assert "pool.run" in kernel.run(f"%%prun --solo\n{use}", "RankError").traceback
    assert kernel.ranks("total(1, group)") == [2, 2]


def test_a_thread_stays_in_the_world_where_it_started(kernel):
    start = """
{0} = queue.Queue(), queue.Queue()
def serve(asked, said):
    while asked.get(): threading.Thread(target=lambda: said.put(total(1))).start()
threading.Thread(target=serve, args={0}).start()"""
    ask = "[(asked.put({}), said.get() if {} else 0)[1] for asked, said in (pools, solos)]"
    kernel.run("%%prun" + start.format("pools"))
    kernel.run("%%prun --solo" + start.format("solos"))
    assert (
        kernel.ranks(ask.format(1, 1), "--solo") == kernel.ranks(ask.format(1, 1)) == [[2, 1]] * 2
    )
    kernel.ranks(ask.format(0, 0))


def test_a_script_runs_in_a_world_of_one(kernel):
    script = "dist.init_process_group('gloo', rank=0, world_size=1)\ndist.destroy_process_group()"
    assert kernel.ranks(f"{script}\ntotal(1)", "--solo") == [1, 1]
    cell = kernel.run("%%prun --solo\ndist.init_process_group(world_size=world_size)", "RankError")
    assert "is a world of one" in cell.traceback


def test_a_deadlock_after_destroy_process_group_is_explained(kernel):
    evaluate = "if rank == 0 and dist.is_initialized(): total(1)"
    for code in (f"%%prun\ndist.destroy_process_group()\n{evaluate}", f"%%prun\n{evaluate}"):
        text = kernel.run(code, "DeadlockError").traceback
        assert "is_initialized() stays true" in text and "--solo --ranks 0" in text
    kernel.run(f"%%prun --solo --ranks 0\n{evaluate}")
    kernel.run("%%prun\ntotal(1)")
    assert "destroy_process_group" not in kernel.run(code, "DeadlockError").traceback


def test_trials_that_share_a_model_and_a_solo_model_in_the_pool_are_told(kernel):
    kernel.run("base = one_weight()")
    assert not kernel.run("list(pool.map(lambda t: train(copy.deepcopy(base), t), [1, 2]))").stderr
    assert "`base`" in kernel.run("list(pool.map(lambda t: train(base, t), [1, 2]))").stderr
    assert not kernel.run("%%prun --solo\nlone = DDP(one_weight()); train(lone, rank)").stderr
    assert not kernel.run("%%prun\nlone.module.weight").stderr
    assert "no other rank" in kernel.run("%%prun\ntrain(lone, rank)").stderr


@pytest.mark.parametrize(
    ("function", "named"),
    [
        ("functools.partial(train, one_weight())", "the Linear that the function holds"),
        ("lambda t, model=one_weight(): train(model, t)", "the Linear that the function holds"),
        ("lambda t: train(models['small'], t)", "`models['small']`"),
        ("lambda t: train_theirs(t)", "`theirs`"),
        ("lambda t: theirs.weight.data.add_(t)", "`theirs`"),
        ("lambda t: bare.detach().add_(t)", "`bare`"),
        ("functools.partial(lambda r, t: r.random(), random.Random(0))", "a random generator"),
    ],
)
def test_what_trials_share_is_told_however_it_reaches_them(kernel, function, named):
    kernel.run("import functools, random; models = {'small': one_weight()}")
    kernel.run("bare = torch.zeros(1, requires_grad=True)")
    kernel.run("%%prun\ntheirs = one_weight()\ndef train_theirs(t): return train(theirs, t)")
    assert named in kernel.run(f"list(pool.map({function}, [1, 2]))").stderr


def test_a_compiled_function_sees_the_world_that_it_runs_in(kernel):
    code = "sized = torch.compile(lambda x: x * dist.get_world_size(), backend='eager')"
    kernel.run(f"%%prun\n{code}")
    for flags, size in [("", 2), ("--solo", 1), ("", 2), ("--solo", 1)]:
        assert kernel.ranks("sized(torch.ones(1)).item()", flags) == [size] * 2
