"""`%nbdist memory` on a GPU."""

import pytest

pytestmark = pytest.mark.gpu
MIB = 1 << 20


def test_the_rows_add_up_to_the_card_and_name_the_holders(new_kernel):
    pytest.importorskip("cupy")
    kernel = new_kernel()
    kernel.run("""%%prun --gpus 1
import cupy, torch
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4096, 4096).to(device))
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(8, 4096, device=device)).sum().backward(); optimizer.step()
history = [model.module(torch.ones(4096, 4096, device=device)).mean() for _ in range(6)]
array, corner = cupy.ones(1 << 24), cupy.ones(1 << 25)[:4]
shared, on_host = torch.from_dlpack(array), torch.ones(1 << 24)
torch.ones(1 << 28, device=device).shape""")
    rows = kernel.eval("__import__('nbdist').current_pool().memory()")
    text = kernel.run("%nbdist memory").displayed
    print(text)
    sizes = {row["name"]: row["bytes"] / MIB for row in rows if row["device"] == "cuda:0"}
    expected = {"model": 192, "optimizer": 128, "history": 384, "array": 128, "corner": 256}
    assert {name: sizes[name] for name in expected} == pytest.approx(expected, rel=0.02)
    assert "shared" not in sizes and sizes["the allocator's cache"] >= 1024
    assert 0 <= sizes["not held by a variable"] < 150  # cuBLAS's workspaces.
    (usable,) = kernel.ranks("torch.cuda.mem_get_info()[1]")
    assert sum(sizes.values()) == pytest.approx(usable / MIB, rel=0.02)
    assert "`history` keeps 6 autograd graphs, 384 MiB" in text and "on_host" in text

    greedy = "def f():\n    held = torch.ones(1 << 29, device=device)\n    torch.empty(1 << 42, device=device)\nf()"
    said = kernel.run(f"%%prun\n{greedy}", "RankError").traceback
    assert "`held` in f(), 2.0 GiB (tensors); `history`, 384 MiB" in said and "`corner`" in said
