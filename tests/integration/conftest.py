import pytest

from tests.kernel import Kernel

# Libraries that read these take the notebook's one task for the whole job.
ONE_TASK_SLURM_JOB = {
    "SLURM_JOB_ID": "4242",
    "SLURM_JOB_NAME": "jupyter",
    "SLURM_JOB_NODELIST": "localhost",
    "SLURM_NODELIST": "localhost",
    "SLURM_JOB_NUM_NODES": "1",
    "SLURM_NNODES": "1",
    "SLURM_NODEID": "0",
    "SLURM_NTASKS": "1",
    "SLURM_NTASKS_PER_NODE": "1",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
}

COMMON = """
import os, nbdist, torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

def make_data():
    x = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, x.sum(1, keepdim=True))

def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))

def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()]).tolist()

def step(model, optimizer, x, y, backward=torch.Tensor.backward):
    optimizer.zero_grad()
    backward(torch.nn.functional.mse_loss(model(x), y))
    optimizer.step()

def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)

alone = make_model()
step(alone, sgd(alone), *make_data().tensors)
"""


def pytest_itemcollected(item):
    """The libraries are absent from a plain install, where a test without the mark would run."""
    item.add_marker(pytest.mark.integration)


@pytest.fixture(scope="session")
def notebook(tmp_path_factory):
    """One pool of two CPU ranks for all the libraries, so each meets what the others left."""
    kernel = Kernel(tmp_path_factory.mktemp("libraries"))
    try:
        kernel.run("%nbdist start --cpus 2")
        kernel.run(COMMON)
        yield kernel
    finally:
        kernel.close()


@pytest.fixture(params=["plain", "slurm"])
def anywhere(request, notebook):
    """Runs a test twice: the second time with a Slurm job's environment, which the ranks follow."""
    job = ONE_TASK_SLURM_JOB if request.param == "slurm" else {}
    notebook.run(f"os.environ.update({job})")
    assert notebook.ranks("os.environ.get('SLURM_JOB_ID')") == [job.get("SLURM_JOB_ID")] * 2
    yield notebook
    notebook.run(f"for _name in {list(job)}: del os.environ[_name]")


@pytest.fixture
def trains_together(notebook):
    """Checks a cell that takes one step on half of the data a rank, and ends `size, weights`."""

    def check(code, tolerance=1e-6):
        (size, first), (other_size, second) = notebook.ranks(code)
        assert size == other_size == 2
        assert first == second
        assert first == pytest.approx(notebook.eval("weights(alone)"), abs=tolerance)
        after = "int(os.environ['LOCAL_RANK']), os.environ['WORLD_SIZE'], nbdist.all_reduce(1)"
        assert notebook.ranks(after) == [(0, "2", 2), (1, "2", 2)]

    return check
