"""Snapshots of GPU ranks on NCCL."""

import re

import pytest

from tests.gpu.sharing import sharing_a_gpu
from tests.gpu.test_on_gpus import start
from tests.snapshots.cells import STATE, Training

pytestmark = pytest.mark.gpu

GRAPH = """
net = network().eval()
adam = torch.optim.Adam(net.parameters(), 0.01, capturable=True)
x = torch.randn(8, 8, device=device)
nbdist.snapshot("new")
with torch.cuda.stream(side := torch.cuda.Stream()):
    net(x).square().mean().backward(); adam.step()
torch.cuda.synchronize()
adam.zero_grad()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    net(x).square().mean().backward(); adam.step()
nbdist.snapshot("warm")
def replayed(steps):
    for _ in range(steps): graph.replay()
    return net[0].weight.tolist()
"""


@pytest.fixture(params=["one GPU", pytest.param("two GPUs", marks=pytest.mark.gpu(count=2))])
def training(request, new_kernel, tmp_path):
    if request.param == "two GPUs":
        return Training(start(new_kernel, "--gpus 2"))
    return Training(start(new_kernel, "--gpus 0,0 --backend nccl", **sharing_a_gpu(tmp_path)))


def test_a_rollback_is_exact_and_takes_no_gpu_memory(training):
    kernel, allocated = training.kernel, "torch.cuda.memory_allocated()"
    for how in ("ddp", "fsdp2", "tp"):
        training.build(repr(how))
        warm = training.train(3)
        before = kernel.ranks(f"import gc; gc.collect()\n{allocated}")
        kernel.run("%nbdist snapshot")
        assert kernel.ranks(allocated) == before
        first = training.train(3)
        kernel.run("%nbdist rollback")
        assert training.mark() == warm and training.train(3) == first
        training.build(f"{how!r}, seed=1")
        kernel.run("%nbdist rollback")
        assert training.mark() == warm


def test_a_ddp_run_outlives_a_death_in_a_step(training):
    training.build()
    training.train(3)
    warm = training.mark(buffers=False)
    code = f"if rank == 0: os.kill(os.getpid(), signal.SIGKILL)\ntrain({STATE}, 5)"
    error = training.on_ranks(code, "RankDiedError").traceback
    training.build("seed=1")
    training.kernel.run(re.search(r"%nbdist rollback \S+", error)[0])
    assert training.mark(buffers=False) == warm
    training.train(1)


def test_a_cuda_graph_stays_valid(new_kernel):
    training = Training(kernel := start(new_kernel, "--gpus 1"))
    training.on_ranks(GRAPH)
    first = kernel.ranks("replayed(3)")
    kernel.run("%nbdist rollback warm")
    assert kernel.ranks("replayed(3)") == first
    kernel.run("%nbdist rollback new")
    (again,) = kernel.ranks("replayed(4)")
    assert sum(again, []) == pytest.approx(sum(first[0], []), abs=1e-5)  # noqa: RUF017
