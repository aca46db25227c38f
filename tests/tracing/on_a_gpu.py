"""Causes that are planted on a GPU, and the traces that were recorded of them.

NBDIST_RECORD_TRACES=tests/tracing/recorded pytest tests/gpu/test_trace.py   records them again.
"""

import dataclasses
import gzip
import json
from pathlib import Path

from nbdist.engine.tracing import reduction
from nbdist.engine.tracing.schedule import Window

SETUP = """%%prun
import os, time, torch, torch.distributed as dist
from torch.utils.data import DataLoader
def build(layers, width):
    global model, optimizer
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers))).to(device)
    if world_size > 1: model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
def step(rows):
    optimizer.zero_grad()
    loss = model(torch.ones(rows, next(model.parameters()).shape[1], device=device)).mean()
    loss.backward()
    optimizer.step()
    return loss
def read(batch): time.sleep(0.1 * rank); return batch
"""
# Each has its ranks, its cell, and what the verdict must say.
CASES = {
    "healthy": (1, "build(4, 4096)\nfor _ in range(8): step(8192)", "^Nothing stands out"),
    "python": (1, "build(8, 8)\nfor _ in range(8): step(2)", "^The GPU of rank 0 idles .* behind Python"),
    "item": (
        1,
        "build(2, 4096)\nfor _ in range(8):\n    step(8192).item()\n    time.sleep(0.03)",
        r"behind `\.item\(\)` \(cell line 4\), .* once a step",
    ),
    "loader": (
        2,
        "build(2, 256)\nfor _ in DataLoader(range(8), collate_fn=read): step(8).item()",
        r"^rank 1 spends \d+% of each step loading data \(cell line 3\), and the others wait",
    ),
    "communication": (2, "build(2, 8192)\nfor _ in range(8): step(1)", "^The run is bound by communication"),
}  # fmt: skip
_DETAILS = ("correlation", "Collective name", "Process Group Name")


def record_to(path):
    """On a rank: saves what is next reduced, less the details that nothing reads."""
    reduce = reduction.reduce

    def saving(recorded, zero):
        reduction.reduce = reduce
        events = [e for e in recorded.trace["traceEvents"] if e["ph"] == "X" and reduction.role(e)]
        slim = [
            e | {"name": e["name"][:60], "args": {k: v for k, v in e["args"].items() if k in _DETAILS}}
            for e in events
        ]  # fmt: skip
        trace = {"baseTimeNanoseconds": recorded.trace["baseTimeNanoseconds"], "traceEvents": slim}
        window = {**vars(recorded.window), "ending": None}
        saved = vars(dataclasses.replace(recorded, trace=trace, window=window))
        Path(path).write_bytes(gzip.compress(json.dumps(saved).encode()))
        return reduce(recorded, zero)

    reduction.reduce = saving


def load(name, rank):
    path = Path(__file__).parent / "recorded" / f"{name}-{rank}.json.gz"
    saved = json.loads(gzip.decompress(path.read_bytes()))
    del saved["window"]["ending"]
    saved["window"] = Window(**saved["window"])
    saved["samples"] = [(time, tuple(map(tuple, lines))) for time, lines in saved["samples"]]
    return reduction.Recorded(**saved)
