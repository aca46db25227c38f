"""A start, a restart, a pull and a log on one GPU, each in turns with its floor.

python -m benchmarks.one_gpu [ROUNDS]
"""

import sys

from benchmarks.feeding import LOGGING, row
from benchmarks.measure import kernel, print_table, timed
from benchmarks.peers import bare_start
from nbdist.devices.discovery import discover

COPIES = """%%prun
data = w.payload(256).to(device)
pinned = torch.empty_like(data, device="cpu").pin_memory()
into_huge_pages = lambda: torch.from_numpy(numpy.empty(len(data), "u1")).copy_(data)
seconds = lambda copy: median(timed(copy, lambda r: r[-1] == 1, 3))
"""


def measure(notebook, rounds):
    def until_all_reduce(line):
        code = (
            f"%nbdist {line}\npool = nbdist.current_pool()\ntotals = pool.run(w.first_all_reduce)"
        )
        return timed(lambda: notebook.run(code), lambda _: notebook.eval("totals[0]") == 1, 1, 0)[0]

    def pull():
        ours = notebook.eval("median(timed(lambda: pool.pull('data')[0], lambda r: w.read(r) == 2, 3))")  # fmt: skip
        fresh = "min(seconds(data.cpu), seconds(into_huge_pages))"
        return ours, *notebook.ranks(f"{fresh}, seconds(lambda: pinned.copy_(data))")[0]

    starts = []
    for _ in range(rounds):
        notebook.run("%nbdist stop")
        starts.append(
            (bare_start(1, "nccl"), *map(until_all_reduce, ("start --gpus 1", "restart")))
        )
    bare, cold, warm = zip(*starts, strict=True)
    yield row("Start to the first all-reduce; a bare process", zip(cold, bare, strict=True), 1.1)
    yield row("`%nbdist restart`; a cold start", zip(warm, cold, strict=True), 0.25)
    notebook.run(COPIES)
    ours, fresh, pinned = zip(*(pull() for _ in range(3 * rounds)), strict=True)
    yield row(
        "`pool.pull` of 256 MiB; a copy into fresh memory", zip(ours, fresh, strict=True), 1.3
    )
    yield [*row("The same; into pinned memory", zip(ours, pinned, strict=True), 1.3)[:4], "", ""]
    logs = "[pool.run(logging, log)[0] for log in (True, False)]"
    for _ in range(rounds):
        notebook.run(f"pairs.append({logs})")
    yield row("`nbdist.log(loss=loss)`; `loss.item()`", notebook.eval("pairs"), None)


def main(rounds=5):
    if not (gpus := discover().gpus):
        return print("There is no GPU, so its benchmark is left out.")
    with kernel() as notebook:
        notebook.run("import nbdist, numpy, torch\nfrom benchmarks import workloads as w")
        notebook.run(f"from statistics import median\npairs = []\n{LOGGING}")
        rows = list(measure(notebook, rounds))
    print(f"On {gpus[0].name}; medians of {rounds} rounds\n")
    print_table(["work; its floor", "nbdist", "floor", "ratio", "target", ""], rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
