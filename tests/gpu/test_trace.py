"""`--trace` on a GPU. Other work on the card would change the verdicts."""

import json
import re

import pytest

from tests.gpu.sharing import sharing_a_gpu
from tests.kernel import Kernel

pytestmark = pytest.mark.gpu

SETUP = """%%prun
import os, time, torch, torch.distributed as dist
from torch.utils.data import DataLoader
def build(layers, width):
    global model, optimizer
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers))).to(device)
    if world_size > 1: model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
def step(rows):
    optimizer.zero_grad()
    loss = model(torch.ones(rows, next(model.parameters()).shape[1], device=device)).mean()
    loss.backward()
    optimizer.step()
    return loss
def read(batch): time.sleep(0.1 * rank); return batch
"""
# Each has its ranks, its cell, and what the verdict must say.
CASES = {
    "healthy": (1, "build(4, 4096)\nfor _ in range(8): step(8192)", "^Nothing stands out"),
    "python": (1, "build(8, 8)\nfor _ in range(8): step(2)", "^The GPU of rank 0 idles .* behind Python"),
    "item": (
        1,
        "build(2, 4096)\nfor _ in range(8):\n    step(8192).item()\n    time.sleep(0.03)",
        r"behind `\.item\(\)` \(cell line 4\), .* once a step",
    ),
    "loader": (
        2,
        "build(2, 256)\nfor _ in DataLoader(range(8), collate_fn=read): step(8).item()",
        r"^rank 1 spends \d+% of each step loading data \(cell line 3\), and the others wait",
    ),
    "communication": (2, "build(2, 8192)\nfor _ in range(8): step(1)", "^The run is bound by communication"),
}  # fmt: skip


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    """By their number of ranks."""
    made = {}
    for count in (1, 2):
        folder = tmp_path_factory.mktemp("trace")
        made[count] = Kernel(folder, sharing_a_gpu(folder))
        made[count].start(f"%nbdist start --gpus {'0,' * count} --backend nccl")
    for kernel in made.values():
        kernel.run(SETUP)
    yield made
    for kernel in made.values():
        kernel.close()


@pytest.mark.parametrize("name", CASES)
def test_a_planted_cause_gets_its_verdict(kernels, name):
    count, code, verdict = CASES[name]
    cell = kernels[count].run(f"%%prun --trace trace.json\n{code}")
    print(cell.text)
    assert re.search(verdict, cell.displayed) and not cell.stderr
    events = json.loads((kernels[count].folder / "trace.json").read_text())["traceEvents"]
    kernel_pids = {event["pid"] for event in events if event.get("cat") == "kernel"}
    assert len(kernel_pids) == count


def test_a_long_loop_is_recorded_in_part(kernels):
    cell = kernels[2].run("%%prun --trace\nbuild(2, 256)\nfor _ in range(100): step(8)\nNone")
    assert "Recorded steps 4 to " in cell.displayed and "to 100" not in cell.displayed


def test_a_collective_that_is_stuck_still_ends_and_is_shown(kernels):
    code = "%%prun --trace\nx = torch.ones(1, device=device)\nif rank: dist.all_reduce(x); x.item()"
    cell = kernels[2].run(code, "DeadlockError")
    print(cell.text)
    assert "wait for one another" in cell.displayed
    assert kernels[2].ranks("x.fill_(1); dist.all_reduce(x)\nx.item()") == [2, 2]


def test_a_window_closes_beside_a_collective_that_waits_for_this_rank(kernels):
    code = """%%prun --trace
x, gate, end = torch.ones(1, device=device), torch.ones(1), time.time() + 2
if rank: dist.recv(gate, 0)
work = dist.all_reduce(x, async_op=True)
while not rank and time.time() < end: pass
if not rank: dist.send(gate, 1)
work.wait()
assert x.item() == 2"""
    assert "Recorded the first" in kernels[2].run(code).displayed


def test_a_running_job_is_traced_and_goes_on(kernels):
    kernel = kernels[2]
    loop = "for _ in DataLoader(range(10**6), collate_fn=read): step(8).item()"
    kernel.run(f"%%prun --background\nbuild(2, 256)\n{loop}")
    kernel.run("job = _")
    for _ in range(2):
        shown = kernel.run("%nbdist trace 500ms").displayed
        print(shown)
        assert re.match(CASES["loader"][2], shown)
    assert "model" in kernel.run("%nbdist memory").displayed and not kernel.eval("job.done()")
    kernel.run("%nbdist interrupt")
