"""What the ranks run in the fault benchmark: a DDP model, an FSDP2 model and a loader's worker."""

import contextlib
import os
import signal
import time
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import nbdist

RANKS = 4
MODELS = ("DDP", "FSDP2")
held = SimpleNamespace()


def network():
    torch.manual_seed(0)
    layers = [nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 4)]
    return nn.Sequential(*layers).to(nbdist.get_device(), torch.double)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def build(local_rank, replaced=range(RANKS), shards=None):
    """Make all on the `replaced` ranks. DDP comes from a survivor, and FSDP2 from `shards`."""
    if local_rank in replaced:
        held.keepsake, held.net, held.sharded = local_rank, network(), network()
        mesh = init_device_mesh(nbdist.get_device().type, (RANKS,))
        for part in (held.sharded[0], held.sharded[2], held.sharded):
            fully_shard(part, mesh=mesh)
        held.optimizers = {"DDP": sgd(held.net), "FSDP2": sgd(held.sharded)}
        for parameter in held.sharded.parameters():
            held.optimizers["FSDP2"].state[parameter]["momentum_buffer"] = parameter.detach() * 0
        for tensor, saved in zip(_shards(), shards or (), strict=shards is not None):
            tensor.copy_(saved)
        held.loader = DataLoader([1.0], num_workers=1, persistent_workers=True)
    source = min(set(range(RANKS)) - set(replaced), default=0)
    nbdist.resync(held.net, held.optimizers["DDP"], src=source)
    held.ddp = DistributedDataParallel(held.net, bucket_cap_mb=0.1)


def _shards():
    state = held.optimizers["FSDP2"].state
    pairs = ((p.detach(), state[p]["momentum_buffer"]) for p in held.sharded.parameters())
    return [tensor.to_local() for pair in pairs for tensor in pair]


def checkpoint(_):
    return [tensor.clone() for tensor in _shards()]


def step(local_rank, number, which, fault=None, victim=None, clock=None):
    def strike(*_):
        with open(clock, "w") as file:
            file.write(str(time.time()))
        if fault.startswith("raise"):
            raise ValueError("injected")
        if fault.startswith("die"):
            os.kill(os.getpid(), signal.SIGKILL)

    def arm(layer, inputs, output):  # It fires when later layers' gradients are on their way.
        output.register_hook(strike)

    device, mine = nbdist.get_device(), local_rank == victim
    (scale,) = held.loader
    if mine and "backward" not in fault:
        strike()
        if fault == "interrupt":
            time.sleep(600)
        if fault == "another collective":
            dist.barrier()
        if fault == "recv without send":
            dist.recv(torch.ones(1, device=device), (victim + 1) % RANKS)
        return
    if fault == "skip new_group":
        dist.new_group()
    generator = torch.Generator().manual_seed(number * RANKS + local_rank)
    x = (scale * torch.randn(16, 32, dtype=torch.double, generator=generator)).to(device)
    model, net = (held.ddp, held.net) if which == "DDP" else (held.sharded, held.sharded)
    held.optimizers[which].zero_grad()
    with net[0].register_forward_hook(arm) if mine else contextlib.nullcontext():
        (model(x) - x[:, :4]).square().mean().backward()
    held.optimizers[which].step()


def overlap(local_rank, slow):
    """Correct code that looks like a deadlock: all wait, but for one that computes meanwhile."""
    total = torch.tensor(local_rank + 1, device=nbdist.get_device())
    pending = dist.all_reduce(torch.ones_like(total), async_op=True)
    until = time.monotonic() + (local_rank == slow)
    while time.monotonic() < until:
        pass
    dist.all_reduce(total)
    pending.wait()
    return total.item()


def leave_a_collective(_):
    dist.all_reduce(torch.ones(1, device=nbdist.get_device()), async_op=True)


def check(local_rank):
    total = torch.tensor(local_rank + 1, device=nbdist.get_device())
    dist.all_reduce(total)
    return total.item(), held.keepsake, (os.getpid(), id(held.net), id(held.sharded))


def weights(_):
    tensors = [*held.net.parameters(), *_shards()]
    return torch.cat([tensor.detach().flatten() for tensor in tensors])
