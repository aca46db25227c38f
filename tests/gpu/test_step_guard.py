"""After an error, a stop or a death on NCCL, the survivors hold what an undisturbed run held.

With NBDIST_GUARD_STEPS=0 in the environment, each of these fails on its numbers.
"""

import os

import pytest

from tests.gpu.sharing import sharing_a_gpu
from tests.gpu.test_on_gpus import start

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(400)]
GUARD = {"NBDIST_GUARD_STEPS": os.environ.get("NBDIST_GUARD_STEPS", "undo")}

TRAINING = """
import copy
from torch import nn

class Run:
    def __init__(self, kind):
        torch.manual_seed(0)
        self.kind, device = kind, nbdist.get_device()
        dtype = torch.float32 if kind == "fused" else torch.float64
        self.net = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, 1, bias=False))
        self.net[0].bias = None
        self.net.to(device, dtype)
        self.x = torch.randn(dist.get_world_size(), 16, 8, device=device, dtype=dtype)[dist.get_rank()]
        self.average = copy.deepcopy(self.net).requires_grad_(False)
        if kind == "fsdp2":
            from torch.distributed.fsdp import fully_shard
            self.model, self.average = fully_shard(self.net), nn.Identity()
        elif kind == "fsdp1":
            from torch.distributed.fsdp import FullyShardedDataParallel
            self.model, self.average = FullyShardedDataParallel(self.net), nn.Identity()
        else:
            self.model = nn.parallel.DistributedDataParallel(self.net, broadcast_buffers=False, gradient_as_bucket_view=kind == "graph")
        if kind == "compiled model":
            self.model = torch.compile(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01, fused=kind == "fused" or None, capturable=kind == "graph")
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.scaler = torch.amp.GradScaler(enabled=kind == "fused", growth_interval=2)
        self.update = lambda: self.scaler.step(self.optimizer)
        if kind == "compiled step":
            self.update = torch.compile(self.optimizer.step, backend="eager")
        self.unseen = kind in ("compiled step", "graph")

    def backward(self, strike):
        self.optimizer.zero_grad(set_to_none=self.kind != "graph")
        self.loss = (self.model(self.x) - self.x[:, :1]).square().mean()
        strike()
        self.scaler.scale(self.loss).backward()

    def step(self, strike=lambda: None):
        if self.kind == "closure":
            self.optimizer.step(lambda: self.backward(strike))
        else:
            self.backward(strike)
            self.update()
        self.scaler.update()
        if not self.unseen:
            self.scheduler.step()
        for mean, parameter in zip(self.average.parameters(), self.net.parameters()):
            mean.lerp_(parameter.detach(), 0.5)

    def train(self, steps):
        for number in range(steps):
            self.step()
            if self.kind == "graph" and number == 2:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                    self.optimizer.step()
                self.update = graph.replay
        return self

    def state(self):
        held = [t for p in self.optimizer.param_groups[0]["params"] for t in (p, *self.optimizer.state[p].values())]
        tensors = [*held, *self.net.buffers(), *self.average.parameters()]
        numbers = [x for t in tensors for x in getattr(t, "_local_tensor", t).flatten().tolist()]
        return [*numbers, self.optimizer.param_groups[0]["lr"], self.scheduler.last_epoch, self.scaler.get_scale()]

def undisturbed(kind):
    global run
    # DDP waits for the GPU in each of its first ten steps, to time them.
    run, twin = Run(kind).train(12), Run(kind).train(12)
    twin.backward(lambda: None)  # The forward pass before the stuck collective is sound, and stays.
    return twin.state()

def disturbed(fault, steps=300, then=lambda run: None):
    global in_finally
    try:
        if dist.get_rank() == dist.get_world_size() - 1:
            run.step(fault)
        for _ in range(steps):
            run.step()
        then(run)
    finally:
        in_finally = run.state() if then is read_in_finally else None

def read_in_finally(run): torch.cuda.synchronize()
def error(): 1 / 0
def dawdle(): print("dawdling"); time.sleep(600)
def die(): torch.cuda.synchronize(); time.sleep(1); os._exit(1)
"""


@pytest.fixture(params=["one GPU", pytest.param("three GPUs", marks=pytest.mark.gpu(count=3))])
def nccl(request, new_kernel, tmp_path):
    """Three ranks, so that one survivor's abort can reach another."""
    if request.param == "one GPU":
        env = {**GUARD, **sharing_a_gpu(tmp_path)}
        kernel = start(new_kernel, "--gpus 0,0,0 --backend nccl", **env)
    else:
        kernel = start(new_kernel, "--gpus 3", **GUARD)
    kernel.run(f"%%prun\nimport os, time, nbdist, torch, torch.distributed as dist\n{TRAINING}")
    return kernel


def check(kernel, expected, text, state="run.state()"):
    print(text)
    found = kernel.ranks(state, "--ranks 0,1")
    for rank in (0, 1):
        assert found[rank] == pytest.approx(expected[rank], rel=1e-5, abs=1e-7), text
    assert "may be damaged" not in text


def trains_on(kernel):
    code = "run.step()\n[p.tolist() for p in run.net.parameters()]"
    first, *others = kernel.ranks(code)
    assert others == [first] * 2


def prepare(kernel, kind="plain"):
    """Trains `run` for some steps, and returns what it must hold after a fault in the next."""
    return kernel.ranks(f"undisturbed({kind!r})")


def test_an_error(nccl):
    expected = prepare(nccl)
    check(nccl, expected, nccl.run("%%prun\ndisturbed(error)", "RankError").text)
    trains_on(nccl)
    expected = prepare(nccl)
    cell = nccl.run("%%prun\ndisturbed(error, 2, read_in_finally)", "RankError")
    check(nccl, expected, cell.text, "in_finally")
    expected = prepare(nccl)
    cell = nccl.run("%%prun\ndisturbed(error, 2, lambda run: 1 / 0)", "RankError")
    check(nccl, expected, cell.text)


def test_a_stop(nccl):
    expected = prepare(nccl)
    cell = nccl.start("%%prun\ndisturbed(dawdle, 2, lambda run: print('queued'))")
    nccl.until(lambda: cell.idle or ("queued" in cell.text and "dawdling" in cell.text))
    nccl.interrupt()
    check(nccl, expected, nccl.finish(cell, "KeyboardInterrupt").text)
    trains_on(nccl)
    expected = prepare(nccl)
    cell = nccl.run("%%prun --timeout 3\ndisturbed(dawdle)", "KeyboardInterrupt")
    check(nccl, expected, cell.text)


def test_a_death(nccl):
    expected = prepare(nccl)
    check(nccl, expected, nccl.run("%%prun\ndisturbed(die)", "RankDiedError").text)
    code = "import nbdist, torch\nnbdist.all_reduce(torch.ones(1, device=device)).item()"
    assert nccl.ranks(code) == [3] * 3


def errors_in(kernel, cases):
    """Every case is tried, so that one run of the test tells of all."""
    wrong = {}
    for kind, arguments in cases:
        expected = prepare(kernel, kind)
        cell = kernel.run(f"%%prun\ndisturbed(error, {arguments})", "RankError")
        try:
            check(kernel, expected, cell.text)
        except AssertionError:
            wrong[kind, arguments] = cell.stderr
    assert not wrong, "\n".join(f"{case}: {text}" for case, text in wrong.items())


@pytest.mark.parametrize(
    "kinds", ["fused,closure,graph", "fsdp2,fsdp1", "compiled model", "compiled step"]
)
def test_other_ways_to_train(nccl, kinds):
    errors_in(nccl, [(kind, 300) for kind in kinds.split(",")])


@pytest.mark.parametrize(
    "waits",
    [
        ["run.loss.item()", "run.net.state_dict()['0.weight'].cpu()", "torch.ones(1 << 22).cuda()"],
        ["run.x.erfinv()", "torch.cuda.empty_cache()", "torch.empty(1 << 24, pin_memory=True)"],
    ],
    ids=["a copy", "the driver"],
)
def test_wherever_the_survivors_wait(nccl, waits):
    """`erfinv` is a kernel that has yet to be loaded."""
    errors_in(nccl, [("plain", f"2, lambda run: {wait}") for wait in waits])
