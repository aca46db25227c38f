"""What `--trace` costs a step, and how long `%nbdist memory` takes. Two CPU ranks, or one GPU."""

import time
from statistics import median

from benchmarks.measure import kernel, print_table, seconds, summary, timed
from nbdist.devices.discovery import discover

ROUNDS = 7
SETUP = """
import time, torch
from benchmarks.steps import mlp
def step_times(width, batch):
    model, x = mlp(width, batch)
    model, x = torch.nn.parallel.DistributedDataParallel(model.to(device)), x.to(device)
    optimizer, times = torch.optim.SGD(model.parameters(), lr=0.01), []
    for _ in range(70):
        started = time.perf_counter()
        optimizer.zero_grad(); loss = model(x).mean(); loss.backward(); optimizer.step(); loss.item()
        times.append(time.perf_counter() - started)
    return times
"""
INSIDE, AFTER = slice(3, 15), slice(40, None)  # Steps in the recorded window, and after it.


def tracing(notebook, width, batch):
    plain, inside, after, reports = [], [], [], []
    for _ in range(ROUNDS):  # In turns, so that each pair gives a ratio.
        off = notebook.ranks(f"step_times({width}, {batch})")[0]
        on, ended = notebook.ranks(f"step_times({width}, {batch}), time.time()", "--trace")[0]
        reports.append(time.time() - ended)
        plain.append(median(off))
        inside.append(median(on[INSIDE]) / median(off[INSIDE]))
        after.append(median(on[AFTER]) / median(off[AFTER]))
    ratios = (summary(found, "{:.2f}".format) for found in (inside, after))
    return f"{width} wide, batch {batch}", seconds(median(plain)), *ratios, summary(reports)


def memory(notebook, name, code):
    notebook.run(f"%%prun --ranks 0\nheld = {code}")
    ask = "[row['name'] for row in pool.options(ranks=0).memory()]"
    return name, summary(timed(lambda: notebook.eval(ask), lambda names: "held" in names, 5, 0))


if __name__ == "__main__":
    has_gpu = bool(discover().gpus)
    with kernel() as notebook:
        notebook.run(f"%%prun {'--gpus 1' if has_gpu else '--cpus 2'}{SETUP}")
        notebook.run("import nbdist\npool = nbdist.current_pool()")
        sizes = [(4096, 4096) if has_gpu else (256, 512), (64, 32)]
        head = ["MLP under DDP", "step", "in the window", "after the window", "to report"]
        print_table(head, [tracing(notebook, *size) for size in sizes])
        heaps = {
            "a million dicts, each with a number": "[{'a': n} for n in range(10**6)]",
            "100,000 tensors": "[torch.ones(1) for _ in range(10**5)]",
        }
        print_table(["a variable holds", "memory()"], [memory(notebook, *x) for x in heaps.items()])
