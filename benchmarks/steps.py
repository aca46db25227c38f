"""The time of a DDP step on the GPUs: under torchrun, and on a pool with each step guard.

    python -m benchmarks.steps [ROUNDS]

Each round times all four in turn, so that a change in the machine's speed hits them alike. No step
reads the loss, so the CPU can run ahead. On one GPU there is one rank, which is given the guard.
"""

import functools
import importlib.util
import operator
import os
import subprocess
import sys
from collections import defaultdict
from statistics import median

import torch
import torch.distributed as dist
from torch import nn

GUARDS = ("0", "undo", "wait")


def mlp(width, batch):
    layers = [part for _ in range(4) for part in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(*layers), torch.randn(batch, width)


def transformer():
    """GPT-2's shape, on 16 sequences of 1,024 tokens."""
    layer = nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True, norm_first=True)
    body = nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(50304, 768), body, nn.Linear(768, 50304))
    return model, torch.randint(50304, (16, 1024))


def resnet():
    return importlib.import_module("torchvision.models").resnet50(), torch.randn(128, 3, 224, 224)


# Each model, and how many steps make a turn.
MODELS = {
    "MLP": (functools.partial(mlp, 4096, 4096), 60),
    "transformer of GPT-2's size": (transformer, 6),
    "ResNet-50": (resnet, 10),
    "tiny MLP, bound by the CPU": (functools.partial(mlp, 64, 32), 200),
}


@functools.lru_cache(1)
def build(name):
    model, x = MODELS[name][0]()
    model = nn.parallel.DistributedDataParallel(model.cuda())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    return model, x.cuda(), optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)


def milliseconds(name):
    """On the GPU's clock, from after a first step, so that filling its queue is not counted."""
    model, x, optimizer, scheduler = build(name)
    steps = MODELS[name][1]
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for step in range(-1, steps):
        if step == 0:
            start.record()
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        scheduler.step()
    end.record()
    end.synchronize()
    assert loss.isfinite()
    return start.elapsed_time(end) / steps


def on_a_rank(_, name, guard):
    os.environ["NBDIST_GUARD_STEPS"] = guard
    return milliseconds(name)


def guard_a_lone_rank(_):
    from nbdist.engine.groups import heap
    from nbdist.engine.training.gpu import Gpu
    from nbdist.engine.training.guard import StepGuard

    heap.instances(StepGuard)[0].watch(Gpu(torch.device("cuda", 0)))


def under_torchrun():
    """A turn for each line of input. Ranks wait on gloo, since NCCL would spin on the GPU."""
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    waiting = dist.new_group(backend="gloo")
    while True:
        line = [sys.stdin.readline().strip() if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(line, group=waiting)
        if not line[0]:
            os._exit(0)  # gloo's threads sometimes abort the interpreter's own exit.
        found = milliseconds(line[0])
        if dist.get_rank() == 0:
            print(f"ms {found}", flush=True)


def main(rounds=15):
    import nbdist
    from benchmarks import steps  # Ranks then import it too, and keep its model between turns.
    from benchmarks.measure import ENVIRONMENT, free_port, print_table, summary
    from nbdist.devices.discovery import discover

    if not (gpus := discover().gpus):
        return print("There is no GPU, so the step benchmark is left out.")
    names = [n for n in MODELS if n != "ResNet-50" or importlib.util.find_spec("torchvision")]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={len(gpus)}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "-m", "benchmarks.steps"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    rows = []
    with (
        subprocess.Popen(command, env=ENVIRONMENT, **pipes) as script,
        nbdist.DevicePool(gpus="all", env={"OMP_NUM_THREADS": "1"}) as pool,
    ):

        def turn(name, way):
            if way in GUARDS:
                return pool.run(steps.on_a_rank, name, way)[0]
            print(name, file=script.stdin, flush=True)
            return float(next(line for line in script.stdout if line.startswith("ms "))[3:])

        def ratio(way, floor):
            return f"{median(map(operator.truediv, times[way], times[floor])):.3f}"

        if len(gpus) == 1:
            pool.run(steps.guard_a_lone_rank)
        ways = ["torchrun", *GUARDS]
        for name in names:
            times = defaultdict(list)
            for number in range(-1, rounds):  # The first round warms up.
                for way in ways[number % 4 :] + ways[: number % 4]:
                    times[way if number >= 0 else None].append(turn(name, way))
            spans = [summary(times[way], "{:.3g}".format) for way in ways]
            ratios = [ratio("undo", "0"), ratio("wait", "0"), ratio("undo", "torchrun")]
            rows.append([name, *spans, *ratios])
    print(f"ms a step, on {len(gpus)} of {gpus[0].name}; medians of {rounds} rounds\n")
    head = ["torchrun", *(f"guard `{guard}`" for guard in GUARDS)]
    print_table(["model", *head, "`undo` / `0`", "`wait` / `0`", "`undo` / torchrun"], rows)


if __name__ == "__main__":
    under_torchrun() if "TORCHELASTIC_RUN_ID" in os.environ else main(*map(int, sys.argv[1:]))
