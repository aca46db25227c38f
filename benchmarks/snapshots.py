"""How long a snapshot and a rollback of 1 GiB pause training, against one plain copy of 1 GiB.

    python -m benchmarks.snapshots [ROUNDS]

The state is a transformer's weights and AdamW's moments, in about 580 tensors. The copy goes from
the device into memory that is already there, pinned on a GPU. Each round times all in turn, and
the slowest rank counts. The files go to the temporary folder, and nothing waits for the disk.
"""

import itertools
import operator
import sys
import tempfile
import time
from collections import defaultdict
from statistics import median

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

import nbdist
from nbdist.spmd.where import synchronize_device

FILE_ROUNDS = 3


def build(how):
    torch.manual_seed(0)
    with torch.device(nbdist.get_device()):
        model = nn.Sequential(*(nn.TransformerEncoderLayer(768, 12, 3315) for _ in range(12)))
    if how == "FSDP2":
        for part in (*model, model):
            fully_shard(part)
    elif nbdist.get_world_size() > 1:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2, 1, 768, device=nbdist.get_device())).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def pause(work):
    synchronize_device()
    nbdist.barrier()
    started = time.perf_counter()
    work()
    synchronize_device()
    return max(nbdist.all_gather(time.perf_counter() - started))


def measure(_, how, rounds, folder):
    model, optimizer = build(how)
    rank, device = nbdist.get_rank(), nbdist.get_device()
    count = 3 * sum(parameter.numel() for parameter in model.parameters()) if rank == 0 else 0
    source = torch.ones(count, device=device)
    target = torch.zeros(count, pin_memory=device.type == "cuda")

    numbers = itertools.count()

    def save():
        if how == "FSDP2" or rank == 0:
            torch.save((model.state_dict(), optimizer.state_dict()), f"{folder}/{rank}.pt")

    def checkpoint():
        weights, moments = get_state_dict(model, optimizer)
        writer = dcp.FileSystemWriter(f"{folder}/{next(numbers)}", sync_files=False)
        dcp.save({"model": weights, "optimizer": moments}, storage_writer=writer)

    times = defaultdict(list, first=[pause(nbdist.snapshot)])
    nbdist.snapshot()  # The second too gets fresh memory. Later ones take turns between the two.
    weight = next(model.parameters()).detach()
    for number in range(rounds):
        times["copy"].append(pause(lambda: target.copy_(source)))
        times["snapshot"].append(pause(nbdist.snapshot))
        before = weight.clone()
        weight += 1
        times["rollback"].append(pause(nbdist.rollback))
        assert torch.equal(weight, before)
        for work in (save, checkpoint) if number < FILE_ROUNDS else ():
            times[work.__name__].append(pause(work))
    dist.barrier()
    return dict(times), 4 * count


def main(rounds=15):
    from benchmarks import snapshots
    from benchmarks.measure import print_table, summary
    from nbdist.devices.discovery import discover

    gpus = discover().gpus
    kind, most = ("gpus", len(gpus)) if gpus else ("cpus", 2)
    rows = []
    for ranks in sorted({1, most}):
        with nbdist.DevicePool(**{kind: ranks}, env={"OMP_NUM_THREADS": "1"}) as pool:
            for how in ("DDP", "FSDP2") if ranks > 1 else ("plain",):
                with tempfile.TemporaryDirectory() as folder:
                    times, size = pool.run(snapshots.measure, how, rounds, folder)[0]
                pool._control.drop_snapshots(None)
                cells = {name: summary(values) for name, values in times.items()}
                for name in ("snapshot", "rollback"):
                    cells[name] += (
                        f" ({median(map(operator.truediv, times[name], times['copy'])):.2f})"
                    )
                order = ("copy", "snapshot", "rollback", "first", "save", "checkpoint")
                rows.append([f"{ranks}, {how}", *map(cells.get, order)])
    print(
        f"{size / 2**30:.2f} GiB on {gpus[0].name if gpus else 'CPU'} ranks; medians of {rounds}\n"
    )
    ours = ["repeated snapshot (copies)", "rollback (copies)", "first snapshot"]
    print_table(["ranks", "one copy", *ours, "`torch.save`", "`distributed.checkpoint`"], rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
