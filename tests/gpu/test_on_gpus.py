"""What only real hardware can show."""

import re

import pytest

from nbdist.devices.discovery import discover
from tests.gpu.sharing import sharing_a_gpu

pytestmark = pytest.mark.gpu

HAS_CONTEXT = """
import ctypes
def has_context():
    driver, flags, active = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint(), ctypes.c_int()
    failed = driver.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active))
    return not failed and bool(active.value)
"""
TRAINING = """%%prun
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
group = dist.new_group()
def step():
    optimizer.zero_grad(); model(torch.ones(4, device=device) * rank).sum().backward(); optimizer.step()
    total = torch.ones(1, device=device); dist.all_reduce(total, group=group)
    return total.item(), model.module.weight.tolist()
step()
"""


def start(new_kernel, flags, **env):
    kernel = new_kernel(**env)
    kernel.run("import os, time, nbdist, torch, torch.distributed as dist")
    kernel.run(f"%nbdist start {flags}\npool = nbdist.current_pool()")
    return kernel


def test_one_rank_on_nccl_with_no_context_in_the_notebook(new_kernel):
    pytest.importorskip("cupy")
    kernel = start(new_kernel, "--gpus 1")
    kernel.run(HAS_CONTEXT)
    kernel.run("""%%prun --out back
import cupy
x = torch.arange(6.0, device=device); dist.all_reduce(x); x = x.view(2, 3).t()
dict(backend=dist.get_backend(), x=x, array=cupy.arange(3), sparse=x.to_sparse(),
     module=torch.nn.Linear(2, 2).to(device), large=torch.ones(1 << 24, device=device).bfloat16())""")
    kernel.run("""
(got,) = back
assert got["backend"] == "nccl" and got["x"].tolist() == [[0, 3], [1, 4], [2, 5]]
assert type(got["array"]).__module__ == "numpy" and got["large"].float().sum() == 1 << 24
assert not (got["x"].is_cuda or got["sparse"].is_cuda or got["module"].weight.is_cuda)
assert not has_context()""")
    assert discover().gpus[0].uuid in kernel.run("%nbdist status").stdout
    report = kernel.run("%nbdist doctor").stdout
    assert "CUDA: usable" in report and "CuPy:" in report and "unusable" not in report
    assert "only GPU" in kernel.run("%%prun --gpus 100 --restart\npass", "UsageError").stderr


def test_a_notebook_that_holds_cuda_values_starts_ranks_that_share_a_gpu(new_kernel):
    pytest.importorskip("cupy")
    kernel = new_kernel()
    kernel.run("""
import cupy, torch, torch.distributed as dist, triton, triton.language as tl
tensor, host, array = torch.ones(2, device="cuda"), torch.ones(2), cupy.ones(2)
@triton.jit
def double(pointer, N: tl.constexpr):
    at = pointer + tl.arange(0, N)
    tl.store(at, tl.load(at) * 2)""")
    code = """
dist.all_reduce(tensor); double[(1,)](tensor, 2)
dist.get_backend(), str(device), str(tensor.device), host.is_cuda, array.device.id, tensor.tolist()"""
    assert kernel.ranks(code, "--gpus 0,0") == [("gloo", "cuda:0", "cuda:0", False, 0, [4, 4])] * 2
    code = """
@triton.jit
def clear(pointer): tl.store(pointer, 0)
clear[(1,)](tensor)
tensor.tolist()"""
    assert kernel.ranks(code) == [[0, 4]] * 2


def test_out_of_memory_and_a_ruined_context(new_kernel):
    kernel = start(new_kernel, "--gpus 0,0")
    pids = kernel.ranks("kept = torch.ones(1, device=device)\nos.getpid()")
    greedy = "def f():\n    held = torch.ones(1 << 28, device=device)\n    torch.empty(1 << 42, device=device)\nf()"
    assert "OutOfMemoryError" in kernel.run(f"%%prun\n{greedy}", "RankError").traceback
    assert kernel.ranks("torch.cuda.memory_reserved() < 1 << 28") == [True, True]

    cell = kernel.run("%%prun\nif rank: kept[torch.tensor([9], device=device)]\n", "RankError")
    assert "ruined the CUDA context of rank 1" in cell.traceback
    code = "x = torch.ones(1, device=device); dist.all_reduce(x)\nos.getpid(), x.item()"
    assert [(pid in pids, x) for pid, x in kernel.ranks(code)] == [(True, 2), (False, 2)]
    assert kernel.ranks("kept.item()", "--ranks 0") == [1]


def test_the_widget_reads_a_real_card_while_a_cell_runs(new_kernel):
    pytest.importorskip("cupy")
    kernel = new_kernel()
    assert discover().gpus[0].name in str(kernel.run("%nbdist").of("display_data"))
    gate = kernel.folder / "gate"
    shown = kernel.run(f"import os\nos.mkfifo({str(gate)!r})\n%nbdist start --gpus 1\n%nbdist")
    cell = kernel.start(f"""%%prun
import cupy, torch
tensor, array = torch.ones(1 << 28, device=device), cupy.ones(1 << 24)
open({str(gate)!r}).read()""")

    def drawn():
        return str(shown.of("comm_msg") + cell.of("comm_msg"))

    kernel.until(lambda: cell.idle or "torch 1.0 GiB · CuPy 128 MiB" in drawn())
    assert not cell.idle, cell.text
    gate.write_text("")
    kernel.finish(cell)
    assert re.search(r"\d+ °C · \d+ W", drawn()) and re.search(r"[\d.]+ / \d+ GiB", drawn())


@pytest.fixture(params=["one GPU", pytest.param("two GPUs", marks=pytest.mark.gpu(count=2))])
def nccl(request, new_kernel, tmp_path):
    if request.param == "two GPUs":
        return start(new_kernel, "--gpus 2")
    return start(new_kernel, "--gpus 0,0 --backend nccl", **sharing_a_gpu(tmp_path))


def test_recovery_on_nccl(nccl):
    nccl.run(TRAINING)
    ones = "torch.ones(1, device=device)"
    for flags, code, error, message in [
        ("", "if rank: 1 / 0\nstep()", "RankError", "rank 0 was only waiting"),
        ("", f"if rank: dist.all_reduce({ones})", "DeadlockError", "rank 1 waits in all_reduce"),
        ("--ranks 0", "dist.barrier()", "DeadlockError", "rank 0 waits in barrier"),
        ("", f"if rank: dist.all_reduce({ones}, group=dist.new_group())", "DeadlockError", "rank 1 waits"),
        ("", f"g = dist.new_group()\nif rank: dist.all_reduce({ones}, group=g)", "DeadlockError", "rank 1 waits"),
        ("", f"if rank == 0: dist.recv({ones}, 1)", "DeadlockError", "rank 0 waits in recv"),
        ("", f"if rank == 1: dist.recv({ones}, 0)", "DeadlockError", "rank 1 waits in recv"),
        ("--timeout 1", "time.sleep(600) if rank else step()", "KeyboardInterrupt", "time limit"),
    ]:  # fmt: skip
        weights = nccl.ranks("model.module.weight.tolist()")
        cell = nccl.run(f"%%prun {flags}\n{code}", error)
        assert message in cell.traceback and "frame #" not in cell.text
        assert nccl.ranks("model.module.weight.tolist()") == weights
        first, second = nccl.ranks("step()")
        assert first == second and first[0] == 2


def test_a_death_on_nccl(nccl):
    nccl.run(TRAINING)
    weights = nccl.ranks("model.module.weight.tolist()")[:1]
    for wait in ("step()", "x = torch.ones(1, device=device); dist.all_reduce(x); x.item()"):
        cell = nccl.run(f"%%prun\nif rank: os._exit(1)\n{wait}", "RankDiedError")
        assert "frame #" not in cell.text
        code = "nbdist.all_reduce(torch.ones(1, device=device)).item(), nbdist.all_gather('x')"
        assert nccl.ranks(code) == [(2, ["x"] * 2)] * 2
    assert nccl.ranks("model.module.weight.tolist()", "--ranks 0") == weights


def test_different_collectives_are_an_error_on_nccl_even_where_they_end(nccl):
    for code in (
        "dist.all_reduce(torch.ones(1_000_000 * (rank + 1), device=device))",
        "x = torch.ones(1, device=device)\ndist.all_reduce(x) if rank else dist.broadcast(x, 1)",
    ):
        assert "all_reduce" in nccl.run(f"%%prun\n{code}", "DeadlockError").traceback
        assert (
            nccl.ranks("nbdist.all_reduce(torch.ones(9, device=device)).sum().item()") == [18] * 2
        )


def test_uneven_but_matching_traffic_is_no_error_on_nccl(nccl):
    code = """
x, y = torch.full((2,), rank + 1.0, device=device), torch.zeros(2, device=device)
dist.gather(x, [y, y.clone()] if rank == 0 else None)
dist.scatter(y, [x, x] if rank == 0 else None)
dist.all_to_all_single(torch.zeros(2 * rank + 2, device=device), torch.ones(3, device=device), [rank + 1] * 2, [1, 2])
dist.all_gather([torch.zeros(n, device=device) for n in (1, 2)], x[: rank + 1])
for work in dist.batch_isend_irecv([dist.P2POp(dist.irecv if rank else dist.isend, t, 1 - rank) for t in (x, y)]): work.wait()
dist.barrier()
x.tolist(), nbdist.string_list_all_gather(["a"] * rank)"""
    assert nccl.ranks(code) == [([1, 1], ["a"])] * 2


def test_fsdp2_keeps_its_shards_through_a_failure_on_nccl(nccl):
    nccl.run("""%%prun
from torch.distributed.fsdp import fully_shard
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2)).to(device)
for part in (*model, model): fully_shard(part)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def gradients():
    optimizer.zero_grad(); model(torch.ones(4, device=device) + rank).square().sum().backward()
    return [[p.to_local().tolist(), p.grad.to_local().tolist()] for p in model.parameters()]""")
    before = nccl.ranks("gradients()")
    nccl.run(
        "%%prun\nif rank: 1 / 0\nmodel(torch.ones(4, device=device)).sum().backward(); optimizer.step()",
        "RankError",
    )
    assert nccl.ranks("gradients()") == before


@pytest.mark.gpu(count=2)
def test_each_rank_gets_the_gpu_that_was_named(new_kernel):
    kernel = start(new_kernel, "--gpus 1,0")
    code = "str(device), torch.cuda.current_device(), f'GPU-{torch.cuda.get_device_properties(device).uuid}'"
    zero, one, *_ = (gpu.uuid for gpu in discover().gpus)
    assert kernel.ranks(code) == [("cuda:0", 0, one), ("cuda:1", 1, zero)]


def test_pulls_that_reuse_their_way_out_of_the_gpu_keep_their_own_numbers(new_kernel):
    kernel = start(new_kernel, "--gpus 1")
    kernel.run("pulled = []")
    for number in range(3):
        kernel.run(f"%%prun\nblock = torch.full((1 << 24,), {number}, device=device)")
        kernel.run("pulled += pool.pull('block')")
    assert kernel.eval("[x.unique().tolist() for x in pulled]") == [[0], [1], [2]]
