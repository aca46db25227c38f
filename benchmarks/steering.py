"""How soon a look answers, and what a name costs a pool. Two CPU ranks."""

import os
import subprocess
import sys
import tempfile
import time
from statistics import median

from benchmarks.measure import ENVIRONMENT, kernel, print_table, seconds, summary, timed

JOB = """%%prun --background
import time, torch
from benchmarks.steps import mlp
model, x = mlp({width}, {batch})
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer, times = torch.optim.SGD(model.parameters(), lr=0.01), []
for step in range(10**9):
    started = time.perf_counter()
    optimizer.zero_grad(); model(x).mean().backward(); optimizer.step()
    times.append(time.perf_counter() - started)
"""
START = "%nbdist start --cpus 2 --name benchmark"
POOL = "import nbdist\npool = nbdist.current_pool()"


def looks(notebook, width, batch):
    notebook.run(JOB.format(width=width, batch=batch))
    time.sleep(3)
    step = median(notebook.ranks("times[3:]", "--now")[0])
    found = []
    for _ in range(30):
        time.sleep(2.3 * step)  # So that each look comes at another point of a step.
        found += timed(lambda: notebook.run("%%prun --now\nstep"), lambda cell: cell.text, 1, 0)
    notebook.run("%nbdist interrupt")
    return seconds(step), summary(found), seconds(max(found)), seconds(2 * step + 0.05)


def calls(notebook):
    notebook.run(f"{POOL}\nimport numpy\ndata = numpy.ones(256 << 20, 'u1')")
    works = {
        "lambda: pool.run(abs)": 200,
        "lambda: pool.run(lambda _, x: int(x[::4096].sum()), data)": 7,
    }
    return [summary(notebook.eval(f"timed({w}, len, {n})")) for w, n in works.items()]


def attaching():
    with kernel() as notebook:
        return timed(lambda: notebook.run("%nbdist attach benchmark"), lambda c: c.text, 1, 0)[0]


def command(*words):
    return subprocess.check_output([sys.executable, "-m", "nbdist", *words])


if __name__ == "__main__":
    with kernel() as notebook:
        notebook.run("%nbdist start --cpus 2")
        rows = [looks(notebook, *size) for size in ((64, 32), (512, 1024))]
        print_table(["a DDP step", "a look", "the slowest of 30", "target"], rows)
        plain = calls(notebook)
    with tempfile.TemporaryDirectory() as folder:
        ENVIRONMENT["XDG_STATE_HOME"] = os.environ["XDG_STATE_HOME"] = folder
        try:
            with kernel() as notebook:
                notebook.run(START)
                named = calls(notebook)
            rows = [*zip(("an empty call", "send 256 MiB to both"), plain, named, strict=True)]
            rows.append(("attach from a new kernel", "", summary([attaching() for _ in range(5)])))
            status = timed(lambda: command("status", "benchmark"), lambda text: b"idle" in text, 9)
            print_table(
                ["work", "no name", "named"], [*rows, ("`nbdist status`", "", summary(status))]
            )
        finally:
            command("stop", "benchmark")
