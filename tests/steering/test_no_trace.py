"""A run with many looks ends bit for bit as an undisturbed one."""

import random

import pytest

RUN = """
import contextlib
from torch.utils.data import DataLoader
def wrap(kind):
    net = network()
    if kind == "DDP": return DDP(net)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    mesh = init_device_mesh(device.type, (world_size,))
    for part in (net[0], net): fully_shard(part, mesh=mesh)
    return net
def run(kind, numbers):
    model, own = wrap(kind), numpy.random.default_rng(rank)
    for seed in (torch.manual_seed, numpy.random.seed, random.seed): seed(rank)
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler(device.type)
    order = torch.Generator().manual_seed(0)
    loader = DataLoader(torch.randn(80, 4), 8, shuffle=True, generator=order, num_workers=1, persistent_workers=True)
    batches = (batch.to(device) for epoch in range(10**9) for batch in loader)
    for number in numbers:
        for last in (False, True):
            x = next(batches) + random.random() + numpy.random.rand() + own.random()
            with contextlib.nullcontext() if last or kind != "DDP" else model.no_sync():
                scaler.scale(model(x).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=False)
    return number + 1, [getattr(t, "to_local", lambda: t)().tolist() for t in model.state_dict().values()]
"""
LOOKS = {
    "model.eval()\nwith torch.no_grad():\n    for x in loader: model(x.to(device))": None,
    "model(torch.randn(8, 4, device=device))": None,
    "model(x).sum().backward()": None,
    "scaler.scale(model(x).sum()).backward(); scaler.unscale_(optimizer)": None,
    "if kind != 'DDP': model.set_requires_gradient_sync(False); model(x).sum().backward()": None,
    "if kind == 'DDP': rank or model.double().float()": None,
    "next(iter(loader)); own.random(); random.random(); numpy.random.seed(1)": None,
    "torch.set_grad_enabled(False); torch.set_autocast_enabled(device.type, True); number = 0": None,
    "model.eval(); model(torch.ones(3, device=device))": "RankError",
    "if rank: model(x)": "DeadlockError",
    "1 / rank; dist.barrier()": "RankError",
}


@pytest.mark.parametrize("kind", ["DDP", "FSDP2"])
@pytest.mark.slow
def test_fifty_looks_leave_no_trace(jobs, kind):
    jobs.kernel.run(f"%%prun\n{RUN}")
    jobs.start(f"run({kind!r}, steps())", "--out looked")
    chosen = random.Random(kind).choices(list(LOOKS), [6] * 7 + [1] * 4, k=50 - len(LOOKS))
    for code in [*LOOKS, *chosen]:
        jobs.kernel.run(f"%%prun --now\n{code};", LOOKS[code])
    jobs.finish()
    looked = jobs.kernel.eval("list(looked)")
    assert jobs.kernel.ranks(f"run({kind!r}, range({looked[0][0]}))") == looked
