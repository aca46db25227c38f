import json
import subprocess
import sys
import time

from tests.kernel import LIMIT

# It stands at each gate until the test opens it, so no test depends on how fast anything is.
TRAIN = """
import os, time, torch, nbdist
from torch.nn.parallel import DistributedDataParallel as DDP
def gate(name):
    while not os.path.exists(name):
        time.sleep(0.005)
def train(steps, gates={}):
    torch.manual_seed(0)
    model = DDP(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    torch.manual_seed(nbdist.get_rank())
    for step in range(steps):
        if step in gates: gate(gates[step])
        optimizer.zero_grad()
        loss = model(torch.randn(8, 4)).square().mean()
        loss.backward()
        optimizer.step()
        print("rank", nbdist.get_rank(), "step", step)
        nbdist.log(loss=loss.item())
    return model.module.weight.flatten().tolist()
"""


def command(*words, code=0):
    done = subprocess.run(
        [sys.executable, "-m", "nbdist", *words], capture_output=True, text=True, timeout=LIMIT
    )
    assert done.returncode == code, done.stderr
    return done.stdout + done.stderr


def status(name):
    return json.loads(command("status", "--json", "--", name))


def until(condition):
    deadline = time.monotonic() + LIMIT
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def steps_shown(text):
    """For each of two ranks, the steps that it printed."""
    words = [line.split() for line in text.splitlines() if " step " in line]
    return [[int(line[-1]) for line in words if line[-3] == str(rank)] for rank in range(2)]
