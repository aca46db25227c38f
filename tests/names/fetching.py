"""A model's way to the ranks and home again, for CPU ranks and for GPUs."""

SETUP = """
import copy, threading
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down, self.drop = nn.Linear(3, 6), nn.Linear(6, 3), nn.Dropout(0)
    def forward(self, x): return self.down(self.drop(self.up(x).relu()))
def trainers(model):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1, foreach=False)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
def train(model, optimizer, scheduler):
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.arange(6.0).view(2, 3).to(next(model.parameters()).device)).square().sum().backward()
        optimizer.step(); scheduler.step()
def close(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=1e-4, rtol=1e-4)
def mesh(): return init_device_mesh(nbdist.get_device().type, (nbdist.get_world_size(),))
def fsdp1(model, **options):
    return FullyShardedDataParallel(model, device_id=nbdist.get_device(), auto_wrap_policy=ModuleWrapPolicy([nn.Linear]), **options)
def fsdp2(model):
    fully_shard(model.up, mesh=mesh())
    return fully_shard(model, mesh=mesh())
"""
WRAPS = {
    "none": "model",
    "ddp": "DDP(model)",
    "compiled ddp": "torch.compile(DDP(model), backend='eager')",
    "fsdp1": "fsdp1(model)",
    "fsdp1 with its own parameters": "fsdp1(model, use_orig_params=True)",
    "fsdp2": "fsdp2(model)",
    "tensor parallel": "parallelize_module(model, mesh(), dict(up=ColwiseParallel(), down=RowwiseParallel()))",
}  # fmt: skip


def quietly(kernel, code):
    cell = kernel.run(code)
    assert not cell.stderr, cell.text
    return cell


def check_a_model_comes_home(kernel, wrap):
    kernel.run("%%prun\nmodel = optimizer = scheduler = 0\ndel model, optimizer, scheduler")
    kernel.run("model = alias = Net()\nweight = model.up.weight")
    kernel.run("plain = Net()\nplains = trainers(plain)\ntrain(plain, *plains)")
    make = f"model = model.to(device)\nmodel = {wrap}\noptimizer, scheduler = trainers(model)"
    kernel.run(f"%%prun\n{make}\ntrain(model, optimizer, scheduler)")
    assert "%nbdist fetch model" in kernel.run("model").stderr
    quietly(kernel, "%nbdist fetch model")
    quietly(kernel, "optimizer, scheduler = pool.fetch('optimizer', 'scheduler')")
    quietly(kernel, """
assert model is alias and type(model) is Net and model.up.weight is weight and weight.is_cpu
assert scheduler.optimizer is optimizer and scheduler.last_epoch == 2
assert set(optimizer.state) == set(optimizer.param_groups[0]["params"]) == set(model.parameters())
close(model, plain)
twin = copy.deepcopy((model, optimizer, scheduler))
train(*twin); train(plain, *plains); close(twin[0], plain)
model = model.cpu().eval()""")  # fmt: skip
    read = "[m.training for m in model.modules() if type(m) is nn.Dropout]"
    quietly(kernel, f"%%prun\nassert {read} == [False]")
    quietly(kernel, "model(torch.ones(3))")
    quietly(kernel, "%%prun\ntrain(model, optimizer, scheduler)")
    assert "%nbdist fetch model" in kernel.run("model").stderr
    quietly(kernel, "%nbdist fetch model\nclose(alias, plain)")
    for change in ("nn.init.zeros_(model.up.weight)", "model = Net()"):
        kernel.run(change)
        assert "--push model" in kernel.run("%%prun\nmodel;").text
        assert "fetch undid" in kernel.run("%nbdist fetch model --ranks 1").text
        quietly(kernel, "close(model, plain)")
        kernel.run("%nbdist fetch model")
        assert "--push model" not in kernel.run("%%prun\nmodel;").text
    kernel.run("del optimizer, scheduler")
