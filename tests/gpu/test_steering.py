"""Looks and stops on NCCL, with ranks that share one GPU."""

import pytest

from tests.gpu.sharing import sharing_a_gpu
from tests.steering import test_no_trace
from tests.steering.conftest import SETUP, Jobs

pytestmark = pytest.mark.gpu

LOOP = """
model = DDP(network())
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
for step in steps():
    optimizer.zero_grad()
    model(torch.randn(64, 4, device=device)).square().mean().backward()
    optimizer.step()
    scheduler.step()
"""


@pytest.fixture
def jobs(new_kernel, tmp_path):
    kernel = new_kernel(**sharing_a_gpu(tmp_path))
    kernel.run(f"import nbdist, torch, torch.distributed as dist\n{SETUP}")
    kernel.run("%nbdist start --gpus 0,0 --backend nccl")
    return Jobs(kernel)


@pytest.mark.parametrize("kind", ["DDP", "FSDP2"])
def test_fifty_looks_leave_no_trace(jobs, kind):
    test_no_trace.test_fifty_looks_leave_no_trace(jobs, kind)


def test_stops_leave_no_replica_different(jobs):
    for _ in range(10):
        jobs.start(LOOP)
        jobs.kernel.run("job.interrupt(); job.result()", "KeyboardInterrupt")
        first, second = jobs.kernel.ranks(
            "scheduler.last_epoch, [p.tolist() for p in model.parameters()]"
        )
        assert first == second
    assert not jobs.kernel.eval("nbdist.current_pool()._dispatcher.supervisor.machine.repair.count")


def test_a_named_pool_on_nccl_outlives_its_kernel(new_kernel, tmp_path):
    first = new_kernel(**sharing_a_gpu(tmp_path))
    first.run(f"import nbdist, torch, torch.distributed as dist\n{SETUP}")
    first.run("%nbdist start --gpus 0,0 --backend nccl --name on-nccl")
    Jobs(first).start(LOOP)
    first.kill()
    second = new_kernel()
    second.run("%nbdist attach on-nccl")
    steps = second.ranks("step", "--now")
    assert steps[0] == steps[1] >= 2
    second.run("%nbdist fetch model")
    assert second.eval("model[0].weight.device.type") == "cpu"
    second.run("%nbdist stop")
