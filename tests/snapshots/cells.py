"""The cells that the snapshot tests share, on CPU and GPU ranks."""

DEFINITIONS = """
import hashlib, os, random, signal
import nbdist, numpy, torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

def network(width=16):
    layers = [nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(0.1), nn.Linear(width, 600)]
    return nn.Sequential(*layers, nn.Linear(600, 600), nn.Linear(600, 6)).to(nbdist.get_device())

def wrap(net, how):
    if how == "ddp":
        return DistributedDataParallel(net)
    from torch.distributed.device_mesh import init_device_mesh
    mesh = init_device_mesh(nbdist.get_device().type, (nbdist.get_world_size(),))
    if how == "fsdp2":
        from torch.distributed.fsdp import fully_shard
        fully_shard(net[4], mesh=mesh)
        return fully_shard(net, mesh=mesh)
    from torch.distributed.tensor import parallel
    plan = {"4": parallel.ColwiseParallel(), "5": parallel.RowwiseParallel()}
    return parallel.parallelize_module(net, mesh, plan)

def build(how="ddp", seed=0, **options):
    torch.manual_seed(seed)
    model = wrap(network(**options), how)
    torch.manual_seed(seed + nbdist.get_rank() * (how != "tp"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)

def train(model, optimizer, scheduler, steps):
    for _ in range(steps):
        x = torch.randn(8, 8, device=nbdist.get_device())
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

def mark(model, optimizer, scheduler, buffers=True):
    state = [t for p in model.parameters() for t in optimizer.state.get(p, {}).values()]
    tensors = [*model.parameters(), *state, *(model.buffers() if buffers else ())]
    own = (getattr(t, "_local_tensor", t).detach().cpu().numpy().tobytes() for t in tensors)
    return hashlib.md5(b"".join(own)).hexdigest(), scheduler.last_epoch, scheduler.get_last_lr()

def die(*ranks):
    dist.all_reduce(torch.ones(1))
    if nbdist.get_rank() in ranks:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(torch.ones(1))
"""
STATE = "model, optimizer, scheduler"


class Training:
    def __init__(self, kernel):
        self.kernel = kernel
        kernel.run(DEFINITIONS)

    def clear(self):
        self.kernel.run("%nbdist snapshots --drop-all")
        self.on_ranks(
            "from nbdist.engine.training.state import named\n"
            "for name in {f.variable for f in named(globals()).found} | {'noise'}:\n"
            "    globals().pop(name, None)"
        )

    def on_ranks(self, code, raises=None):
        return self.kernel.run(f"%%prun\n{code}", raises)

    def build(self, arguments=""):
        self.on_ranks(f"{STATE} = build({arguments})")

    def train(self, steps):
        return self.kernel.ranks(f"train({STATE}, {steps})\nmark({STATE})")

    def mark(self, **options):
        return self.kernel.ranks(f"mark({STATE}, **{options})")

    def kill(self, *ranks):
        """The error's text."""
        return self.on_ranks(f"die(*{ranks})", "RankDiedError").traceback

    def listed(self):
        return self.kernel.eval("[r.name for r in pool._control.catalog().records]")
