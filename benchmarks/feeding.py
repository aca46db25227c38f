"""Streams of batches, logging and restarts, each in turns with its floor."""

from statistics import median

from benchmarks.measure import kernel, print_table, seconds, summary, timed
from benchmarks.peers import DEVICES

ROUNDS = 5
LOGGING = """
def logging(_, log, count=20_000):
    loss, started = torch.ones((), device=nbdist.get_device()), time.perf_counter()
    for _ in range(count):
        nbdist.log(loss=loss) if log else loss.item()
    return (time.perf_counter() - started) / count
"""
SETUP = """
import nbdist, numpy, torch
from benchmarks import workloads as w
pool, ITEMS, STEPS = nbdist.current_pool(), 60, 10
batch, spare = w.payload(64), w.payload(64)
def changing():
    for number in range(ITEMS):
        batch[::4096] = number
        yield batch
def on_device(x):
    time.sleep(0.06)
    return int(x[::4096].max())
def step(model, x):
    return {"seen": torch.tensor(float(on_device(x.view(-1))))}
def kept_step(*_):
    return on_device(w.kept_payload(32))
executor = nbdist.ParallelExecutor(pool, torch.nn.Linear(1, 1), step)
rows = w.payload(64).view(64, -1)
halves = list(rows.chunk(2))
def each_step(work):
    return median(timed(work, bool, STEPS))
def whole(work, expected):
    return timed(work, lambda found: found == expected, 1, 0)[0] / ITEMS
from statistics import median
"""
STEP = "each_step(lambda: pool.run(kept_step))"
RUN = f"each_step(lambda: executor.run(['seen'], rows)[0] == 1) - {STEP}"
FEED = f"each_step(lambda: pool.run(lambda _, x: on_device(x.view(-1)), pool.feed_parallel(halves))) - {STEP}"
CLONE = "each_step(lambda: batch.clone() is not batch)"
COPY = "each_step(lambda: spare.copy_(batch) is spare)"
# The work, its floor and the most that their ratio may be. Each expression gives seconds.
ROWS = {
    "`map` over a changing 64 MiB buffer, an item": (
        "whole(lambda: list(pool.map(on_device, changing())), list(range(ITEMS)))",
        "whole(lambda: list(pool.map(lambda _: on_device(w.kept_payload(64)), range(ITEMS))), [1] * ITEMS)",
        1.3,
    ),
    "`ParallelExecutor.run` of 64 MiB, beyond its step; the floor is `clone()`": (RUN, CLONE, 1.3),
    "The same for `feed_parallel`": (FEED, CLONE, 1.3),
    "`ParallelExecutor.run`; the floor is `copy_()` into used memory": (RUN, COPY, 1.3),
    "`nbdist.log(loss=loss)`; the floor is `loss.item()`": (
        "pool.options(ranks=0).run(logging, True)[0]",
        "pool.options(ranks=0).run(logging, False)[0]",
        None,
    ),
}


def short(value):
    return f"{value * 1e6:.3g} µs" if 0 < value < 1e-3 else seconds(value)


def row(work, pairs, bound):
    ours, floors = zip(*pairs, strict=True)
    target = "<= 20 µs" if bound is None else f"<= {bound} x floor"
    ratio = median(ours) / median(floors)
    met = median(ours) <= 20e-6 if bound is None else ratio <= bound
    figures = summary(ours, short), summary(floors, short), f"{ratio:.2f}"
    return [work, *figures, target, "met" if met else "missed"]


def measure_feeding():
    with kernel() as notebook:
        notebook.run(f"%nbdist start {DEVICES.format(2)}\n{SETUP}{LOGGING}")

        def value(expression):
            notebook.run(f"_seconds = {expression}")  # A map draws its progress.
            return notebook.eval("_seconds")

        for work, (ours, floor, bound) in ROWS.items():
            yield row(work, [(value(ours), value(floor)) for _ in range(ROUNDS)], bound)


def measure_restart():
    def until_all_reduce(notebook, line):
        code = f"%nbdist {line}\ntotals = nbdist.current_pool().run(w.first_all_reduce)"
        return timed(lambda: notebook.run(code), lambda _: notebook.eval("sum(totals)") == 4, 1, 0)[
            0
        ]

    pairs = []
    with kernel() as notebook:
        notebook.run("import nbdist\nfrom benchmarks import workloads as w")
        for _ in range(ROUNDS):
            cold = until_all_reduce(notebook, f"start {DEVICES.format(2)}")
            pairs.append((until_all_reduce(notebook, "restart"), cold))
            notebook.run("%nbdist stop")
    return row("`%nbdist restart`; the floor is a cold start", pairs, 0.25)


if __name__ == "__main__":
    head = ["work", "nbdist", "floor", "ratio", "target", ""]
    print_table(head, [*measure_feeding(), measure_restart()])
