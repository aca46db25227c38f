"""Sub-groups, CUDA graphs, messages and CPU tensors on NCCL, with ranks that share one GPU."""

import pytest

from tests.gpu.sharing import sharing_a_gpu

pytestmark = pytest.mark.gpu

SETUP = """
import os, time, nbdist, torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
def total(group=None, on="cuda"):
    x = torch.ones(1, device=on)
    dist.all_reduce(x, group=group)
    return x.item()
def capture(x):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph): dist.all_reduce(x)
    return graph
"""


@pytest.fixture
def start(new_kernel, tmp_path):
    def start(ranks=2):
        kernel = new_kernel(**sharing_a_gpu(tmp_path))
        kernel.run(SETUP)
        kernel.run(f"%nbdist start --gpus {','.join('0' * ranks)} --backend nccl")
        return kernel

    return start


def test_a_lone_collective_in_one_of_two_sub_groups(start):
    kernel = start()
    kernel.run("%%prun\ng, h = dist.new_group(), dist.new_group()\ntotal(g), total(h)")
    for group in ("h", "g", "None"):
        cell = kernel.run(f"%%prun\nif rank: total({group})", "DeadlockError")
        assert "rank 1 waits in all_reduce" in cell.traceback and "stuck" not in cell.text
        assert kernel.ranks("total(), total(g), total(h)") == [(2, 2, 2)] * 2


def test_a_lone_collective_of_a_kind_that_has_not_run_yet(start):
    kernel = start()
    kernel.run(
        "%%prun\nx, y = torch.ones(1 << 22, device=device), torch.ones(1 << 23, device=device)"
    )
    for call in ("all_reduce(x)", "all_gather_into_tensor(y, x)", "all_to_all_single(x, x + 1)"):
        kernel.run(f"%%prun\nif rank: dist.{call}", "DeadlockError")
        assert kernel.ranks("total()") == [2, 2]


def test_a_graph_that_captured_a_collective_is_named_and_refused(start):
    kernel = start()
    kernel.run("""%%prun
x, y, plain = torch.ones(1, device=device), torch.ones(1, device=device), torch.cuda.CUDAGraph()
with torch.cuda.graph(plain): y += 1""")
    for mistake, error in [
        ("if rank: total()", "DeadlockError"),
        ("if rank: 1 / 0\ngraph.replay()\nx.item()", "RankError"),
        ("if rank: graph.replay(); x.item()", "DeadlockError"),
    ]:
        assert kernel.ranks("graph = capture(x)\nx.fill_(1); graph.replay()\nx.item()") == [2, 2]
        assert "the CUDA graph `graph`" in kernel.run(f"%%prun\n{mistake}", error).text
        assert "cannot be replayed" in kernel.run("%%prun\ngraph.replay()", "RankError").traceback
        assert kernel.ranks("y.fill_(1); plain.replay()\ny.item(), total()") == [(2, 2)] * 2


def test_a_repair_goes_on_past_an_abort_that_waits_for_an_unknown_graph(start):
    kernel = start()
    kernel.run("""%%prun
x, graph, native = torch.ones(1, device=device), torch.cuda.CUDAGraph(), torch._C._CUDAGraph
with torch.cuda.stream(torch.cuda.Stream()):
    native.capture_begin(graph, None, "global"); dist.all_reduce(x); native.capture_end(graph)""")
    assert "did not close within" in kernel.run("%%prun\nif rank: total()", "DeadlockError").text
    assert kernel.ranks("total()") == [2, 2]


def test_probes_do_not_disturb_a_capture(start):
    code = """
x = torch.zeros(1, device=device)
for _ in range(40):
    dist.all_reduce(torch.ones(1, device=device))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x += 1
        time.sleep(0.15)
    graph.replay()
x.item()"""
    assert start().ranks(code) == [40, 40]


RING = """
def ring(group, receives_first):
    got, own = torch.zeros(1 << 20, device=device), torch.full((1 << 20,), rank + 1.0, device=device)
    calls = [lambda: dist.isend(own, (rank + 1) % 3, group), lambda: dist.irecv(got, (rank - 1) % 3, group)]
    for work in [call() for call in calls[:: -1 if receives_first else 1]]: work.wait()
    return got.mean().item()
"""


def test_a_ring_of_messages_works_on_any_group(start):
    kernel = start(3)
    kernel.run(f"%%prun{RING}\ng = dist.new_group()")
    for _ in range(2):
        for group in ("None", "g"):
            # Two ranks connect on their first message, so at first one must come the other way.
            code = f"ring({group}, rank > 0), ring({group}, True), ring({group}, False)"
            assert kernel.ranks(code) == [(3,) * 3, (1,) * 3, (2,) * 3]
        lone = "if rank == 1: dist.recv(torch.ones(1, device=device), 0, g)"
        assert "rank 1 waits in recv" in kernel.run(f"%%prun\n{lone}", "DeadlockError").traceback


def test_a_model_with_a_compression_hook_trains_on_after_a_stop(start):
    kernel = start()
    kernel.run("""%%prun
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
model = DDP(torch.nn.Linear(1, 1).to(device))
model.register_comm_hook(dist.group.WORLD, bf16_compress_hook)
def step():
    model.zero_grad(); model(torch.ones(1, device=device) * rank).backward()
    return model.module.weight.grad.item()
step()""")
    cell = kernel.start("%%prun\nprint('go')\ntime.sleep(600) if rank else step()")
    kernel.until(lambda: "waiting in" in cell.text)
    kernel.interrupt()
    kernel.finish(cell, "KeyboardInterrupt")
    assert kernel.ranks("step()") == [0.5, 0.5]


def test_cpu_tensors_go_over_gloo_beside_nccl(start):
    kernel = start()
    kernel.run("""%%prun
dist.init_process_group("cpu:gloo,cuda:nccl"); dist.init_process_group()
g = dist.new_group()""")
    sums = "dist.get_backend(), dist.get_backend(g), {total(x, on) for x in (None, g) for on in ('cpu', 'cuda')}"
    for mistake, message in [
        ("if rank: total(on='cpu')", "rank 1 waits in all_reduce"),
        ("total(g, 'cpu' if rank else 'cuda')", "wait in all_reduce"),
        ("if rank: dist.recv(torch.ones(1), 0)", "rank 1 waits in recv"),
        ("dist.broadcast(torch.ones(1), 1) if rank == 0 else total(on='cpu')", "waits in broadcast"),
    ]:  # fmt: skip
        assert message in kernel.run(f"%%prun\n{mistake}", "DeadlockError").traceback
        assert kernel.ranks(sums) == [("nccl", "nccl", {2})] * 2
    message = "x = torch.tensor(rank)\ndist.recv(x, 0) if rank else dist.send(x, 1)\nx.item()"
    assert kernel.ranks(message) == [0, 0]


def test_a_barrier_still_waits_for_the_gpu(start):
    code = "torch.cuda._sleep(1 << 30)\ndist.barrier()\ntorch.cuda.current_stream().query()"
    assert start().ranks(code) == [True, True]


def test_a_checkpoint_is_saved_in_the_background(start):
    kernel = start()
    kernel.run("""%%prun
import torch.distributed.checkpoint as dcp
saving = dcp.async_save({f"x{rank}": torch.full((1 << 20,), rank + 1.0, device=device)}, checkpoint_id="saved")
total()""")
    code = """
saving.result()
state = {"x1": torch.zeros(1 << 20, device=device)}
dcp.load(state, checkpoint_id="saved")
state["x1"].mean().item()"""
    assert kernel.ranks(code) == [2, 2]
