import os

import pytest

MIB = 1 << 20


def named(kernel, rank=0):
    rows = kernel.eval(f"pool.options(ranks={rank}).memory()")
    return {row["name"]: round(row["bytes"] / MIB) for row in rows if row["kind"] == "variable"}


def test_the_table_adds_up_and_counts_shards_and_buckets(kernel):
    kernel.run("""%%prun
from torch.distributed.fsdp import fully_shard
sharded = fully_shard(torch.nn.Linear(2048, 2048))
optimizer = torch.optim.Adam(sharded.parameters())
sharded(torch.ones(2048)).sum().backward(); optimizer.step()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1024, 1024))
history = [model.module(torch.ones(1024, 1024)).mean() for _ in range(6)]
def function(): pass
class Trainer: pass
trainer = Trainer(); trainer.net = type(model)(torch.nn.Linear(1024, 1024))""")
    expected = {"sharded": 16, "optimizer": 16, "model": 8, "history": 24, "trainer.net": 8}
    assert {name: mib for name, mib in named(kernel).items() if mib} == expected
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert sum(row["bytes"] for row in kernel.eval("pool.memory()")) == 2 * total
    (shown,) = kernel.run("%nbdist memory").of("display_data")
    text = shown["data"]["text/plain"]
    assert text.startswith("ranks 0-1") and "<table" in shown["data"]["text/html"]
    assert "`history` keeps 6 autograd graphs, 24 MiB; append `loss.item()`" in text
    assert "weights 8 MiB, gradients 8 MiB" in text
    kernel.run("%%prun\ndel sharded, optimizer, history, trainer\nnbdist.snapshot()")
    assert sum(named(kernel, rank).get("%nbdist snapshot", 0) for rank in (0, 1)) >= 4
    kernel.run("%nbdist snapshots --drop-all")


def test_it_sees_the_locals_of_a_job_that_waits_in_a_backward_pass_and_keeps_none(kernel):
    kernel.run("""%%prun
import os, time, weakref
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1024, 1))
def train():
    kept = [net.module(torch.ones(1024, 1024)).sum() for _ in range(5)]
    reference, loss = weakref.ref(kept[0]), net(torch.ones(1024)).sum()
    while rank and not os.path.exists("go"): time.sleep(0.01)
    loss.backward()
    del kept
    return reference() is None""")
    kernel.run("%%prun --background --out freed\ntrain()")
    kernel.run("job = _")
    while "backward" not in kernel.run("%nbdist stacks").stdout:
        pass
    assert named(kernel)["kept in train()"] == 20
    (kernel.folder / "go").touch()
    assert kernel.eval("list(job.result())") == [True, True]


@pytest.mark.parametrize("how", ["churn()", "list(ThreadPoolExecutor().map(churn, [0]))"])
def test_it_is_safe_beside_a_loop_that_frees_gradients(kernel, how):
    (kernel.folder / "enough").unlink(missing_ok=True)
    kernel.run(f"""%%prun --ranks 0 --background
import os
from concurrent.futures import ThreadPoolExecutor
weights = [torch.ones(1 << 16, requires_grad=True) for _ in range(100)]
def churn(*_):
    while not os.path.exists("enough"):
        loss = sum(weight.square().sum() for weight in weights)
        loss.backward()
        for weight in weights: weight.grad = None
{how}""")
    kernel.run("job = _")
    while "churn" not in kernel.run("%nbdist stacks").stdout and "weights" not in named(kernel):
        pass
    assert kernel.eval("all(pool.options(ranks=0).memory() for _ in range(40))")
    (kernel.folder / "enough").touch()
    kernel.run("job.result()")
    kernel.run("%%prun --ranks 0\ndel weights")


@pytest.mark.parametrize("greedy", ["torch.empty(1 << 50)", "bytearray(1 << 50)"])
def test_running_out_of_memory_names_the_largest_holders(kernel, greedy):
    code = f"""%%prun --ranks 0
first, second, third = (torch.ones(n << 20) for n in (9, 7, 6))
def function():
    held = torch.ones(8 << 20)
    {greedy}
function()"""
    said = kernel.run(code, "RankError").traceback
    assert "`first`, 36 MiB (tensors); `held` in function(), 32 MiB (tensors); `second`" in said
    assert "`third`" not in said
    assert "The last error keeps 32 MiB" in kernel.run("%nbdist memory").displayed
