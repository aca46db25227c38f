"""What the ranks run in the fault benchmark: a DDP or an FSDP2 model, and a loader's worker."""

import contextlib
import os
import signal
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import nbdist
from nbdist.wire.codec import main_namespace

RANKS = 4
MODELS = ("DDP", "FSDP2")
held = SimpleNamespace()


def network():
    torch.manual_seed(0)
    layers = [nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 4)]
    return nn.Sequential(*layers).to(nbdist.get_device(), torch.double)


def arrive(local_rank, replaced=range(RANKS)):
    """What the `replaced` ranks need beside the model."""
    if local_rank in replaced:
        held.keepsake = local_rank
        held.loader = DataLoader([1.0], num_workers=1, persistent_workers=True)
        main_namespace()["held"] = held  # Snapshots take what the rank's variables reach.
        threading.Thread(target=_keep_logging, daemon=True).start()


def _keep_logging():
    """As a logger does, it has threads start and end at any moment."""
    while True:
        (timer := threading.Timer(0.05, int)).start()
        timer.join()


def make_subgroups(_):
    for ranks in ([0, 1], [2, 3], [0, 2], [1, 3]):
        dist.new_group(ranks)


def build(_, which):
    """The cell that builds the model."""
    net = held.net = network()
    net.register_buffer("sign", torch.ones(1, device=nbdist.get_device()))
    if which == "DDP":
        held.model = DistributedDataParallel(net, bucket_cap_mb=0.1)
    else:
        mesh = init_device_mesh(nbdist.get_device().type, (RANKS,))
        for part in (net[0], net[2], net):
            held.model = fully_shard(part, mesh=mesh)
    held.optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)


def _trained():
    state = held.optimizer.state
    tensors = (t.detach() for p in held.net.parameters() for t in (p, *state.get(p, {}).values()))
    return [tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors]


def _negate():
    """So that a mix of two snapshots, or half a rollback, would show in the final weights."""
    for tensor in (*_trained(), held.net.sign):
        tensor.neg_()


def straighten(_):
    if held.net.sign.item() < 0:
        _negate()


def repeat_until_a_death(local_rank, call, victim, seconds, clock):
    """`call` is "snapshot" or "rollback"."""

    def die():
        Path(clock).write_text(str(time.time()))
        os.kill(os.getpid(), signal.SIGKILL)

    nbdist.snapshot()
    if local_rank == victim:
        threading.Timer(seconds, die).start()
    while True:
        _negate()
        getattr(nbdist, call)()


def step(local_rank, number, fault=None, victim=None, clock=None):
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
    held.optimizer.zero_grad()
    with held.net[0].register_forward_hook(arm) if mine else contextlib.nullcontext():
        (held.model(x) - x[:, :4]).square().mean().backward()
    held.optimizer.step()


def keep_going(_):
    """A job with boundaries, which changes no weight."""
    x = torch.ones(16, 32, dtype=torch.double, device=nbdist.get_device())
    while True:
        held.optimizer.zero_grad()
        held.model(x).mean().backward()
        nbdist.pause_point()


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
    return total.item(), held.keepsake, (os.getpid(), id(held.model))


def weights(_):
    return torch.cat([tensor.flatten() for tensor in _trained()])
