"""The work that every toolkit is given. It is importable, so all of them can send it by name."""

import os
import sys
import time

import numpy
import torch
import torch.distributed as dist

MIB = 1 << 20
_kept = {}


def nothing(*_):
    return None


def tiny(x):
    return x + 1


def read(*arguments):
    """Touches every byte of the last argument."""
    return int(arguments[-1].numpy().max()) + int(arguments[-1][-1])


def payload(mib):
    return torch.ones(mib * MIB, dtype=torch.uint8)


def kept_payload(*arguments):
    """Made once, so that fetching it measures only the transfer."""
    mib = arguments[-1]
    if mib not in _kept:
        _kept.clear()
        _kept[mib] = payload(mib)
    return _kept[mib]


def join(*arguments, **options):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group(*arguments, **options)


def first_all_reduce(rank, port=None):
    if port is not None:
        join("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    total = torch.ones(1, device="cuda" if dist.get_backend() == "nccl" else "cpu")
    dist.all_reduce(total)
    return total.item()


def monte_carlo(seed):
    generator = numpy.random.default_rng(seed)
    points = (generator.random((2, 20_000)) for _ in range(700))
    return sum(int((x * x + y * y < 1).sum()) for x, y in points)


def ddp_steps_per_second(device="cpu", steps=300):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 10)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    x = torch.randn(512, 256, device=device)
    losses = []
    for step in range(-10, steps):
        if step == 0:
            started = time.perf_counter()
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    return steps / (time.perf_counter() - started)


if __name__ == "__main__":  # Under torchrun.
    if torch.cuda.device_count() >= 2:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.device_count() >= 2 else "gloo")
    while True:  # A round for each line of input.
        line = [sys.stdin.readline() if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(line)
        if not line[0]:
            break
        rate = ddp_steps_per_second("cuda" if dist.get_backend() == "nccl" else "cpu")
        if dist.get_rank() == 0:
            print(rate, flush=True)
    os._exit(0)  # gloo's threads sometimes abort the interpreter's own exit.
