"""Jobs that train until a file tells them to end, so that no test depends on how fast they are."""

import pytest

SETUP = """
import os, random, time, numpy
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1)).to(nbdist.get_device())
def is_over():
    flag = torch.tensor(float(os.path.exists("over")), device=nbdist.get_device())
    dist.all_reduce(flag)
    return bool(flag)
def steps():
    for number in range(10**9):
        if number == 2: print("under way")
        if is_over(): return
        yield number
"""


class Jobs:
    def __init__(self, kernel):
        self.kernel = kernel

    def start(self, code, flags=""):
        (self.kernel.folder / "over").unlink(missing_ok=True)
        self.cell = self.kernel.run(f"%%prun --background {flags}\n{code}")
        self.kernel.run("job = _")
        self.kernel.until(lambda: "under way" in self.cell.stdout or "Error" in self.cell.text)
        assert "Error" not in self.cell.text, self.cell.text
        return self.cell

    def look(self, code, flags=""):
        return self.kernel.ranks(code, f"--now {flags}")

    def finish(self):
        assert not self.kernel.eval("job.done()"), self.cell.text
        (self.kernel.folder / "over").touch()
        self.kernel.run("job.result()")


@pytest.fixture(scope="module")
def kernel(kernel):
    kernel.run(SETUP)
    return kernel


@pytest.fixture
def jobs(kernel):
    yield Jobs(kernel)
    kernel.run("%nbdist interrupt")
