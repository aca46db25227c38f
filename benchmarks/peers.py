"""nbdist, plain ipyparallel, loky and Dask on the same work: two workers behind a real kernel."""

import operator
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from statistics import median

from benchmarks import workloads
from benchmarks.measure import ENVIRONMENT, free_port, kernel, print_table, seconds, summary, timed
from nbdist.devices.discovery import discover

DEVICES = "--gpus {}" if len(discover().gpus) >= 2 else "--cpus {}"
STARTS = 3
TASKS = "range(2000)"

# For each toolkit: how it starts, calls f(argument) once on both workers, maps, and stops.
TOOLKITS = {
    "nbdist": {
        "start": f"%nbdist start {DEVICES.format(2)}\npool = __import__('nbdist').current_pool()",
        "group": "totals = pool.run(w.first_all_reduce)",
        "both": "lambda f, x: list(pool.run(f, x))",
        "map": "lambda f, xs: list(pool.map(f, xs))",
        "stop": "%nbdist stop",
    },
    "ipyparallel": {
        "start": "import ipyparallel\ncluster = ipyparallel.Cluster(n=2, log_level=40)\n"
        "client = cluster.start_and_connect_sync()\nview = client[:]",
        "group": "totals = view.map_sync(w.first_all_reduce, [0, 1], [port] * 2)",
        "both": "lambda f, x: view.apply_sync(f, x)",
        "map": "lambda f, xs: client.load_balanced_view().map_sync(f, xs)",
        "stop": "cluster.stop_cluster_sync()",
    },
    "loky": {
        "start": "import loky\nexecutor = loky.get_reusable_executor(2, timeout=600)",
        "group": "totals = list(executor.map(w.first_all_reduce, [0, 1], [port] * 2))",
        "both": "lambda f, x: list(executor.map(f, [x, x]))",
        "map": "lambda f, xs, n=1: list(executor.map(f, xs, chunksize=n))",
        "stop": "executor.shutdown()",
    },
    "Dask": {
        "start": "import distributed\nclient = distributed.Client(n_workers=2, threads_per_worker=1,"
        " host='127.0.0.1', dashboard_address=None, memory_limit=0)",
        "group": "totals = client.gather([client.submit(w.first_all_reduce, r, port, workers=[a])"
        " for r, a in enumerate(client.nthreads())])",
        "both": "lambda f, x: list(client.run(f, x).values())",
        "send": "lambda f, x: client.gather([client.submit(f, held, workers=[a], pure=False)"
        " for held in [client.scatter(x, broadcast=True, hash=False)] for a in client.nthreads()])",
        "map": "lambda f, xs: client.gather(client.map(f, xs, pure=False))",
        "stop": "client.shutdown()",
    },
}
CALLS = {
    "empty call": "lambda: both(w.nothing, 0), lambda r: r == [None] * 2, 300",
    "send 256 MiB to both": "lambda: send(w.read, data), lambda r: r == [2, 2], 7",
    "fetch 256 MiB from each": "lambda: [(w.read(x), x) for x in both(w.kept_payload, 256)], lambda r: r[0][0] == r[1][0] == 2, 7",
    "map 2,000 tiny tasks": f"lambda: run_map(w.tiny, {TASKS}), lambda r: r == expected, maps",
}  # fmt: skip
PRINTING = "for i in range(50_000): print('line', i, os.getpid())"

results = defaultdict(dict)


def python(code):
    return subprocess.Popen(
        [sys.executable, "-c", code], env=ENVIRONMENT, stdout=subprocess.PIPE, text=True
    )


def cell_times(notebook, code, repeats, check=lambda cell: True):
    return timed(lambda: notebook.run(code), check, repeats)


def measure_toolkit(name, how):
    print(f"measuring {name}", file=sys.stderr)
    starts = results["start to first all-reduce"][name] = []
    floors = results["start to first all-reduce"].setdefault("floor", [])
    count = STARTS * (3 if name == "nbdist" else 1)
    for attempt in range(count):
        floors += [bare_start()] if name == "nbdist" else []
        with kernel() as notebook:
            notebook.run(f"from benchmarks import workloads as w\nport = {free_port()}")
            starts += timed(lambda: notebook.run(f"{how['start']}\n{how['group']}"), bool, 1, 0)
            assert notebook.eval("list(totals)") == [2, 2]
            if attempt == count - 1:
                measure_running(name, how, notebook)
            notebook.run(how["stop"])


def measure_running(name, how, notebook):
    notebook.run(f"send = {how.get('send', how['both'])}")
    notebook.run(f"both = {how['both']}\nrun_map = {how['map']}")
    notebook.run(f"data = w.payload(256)\nexpected = list(map(w.tiny, {TASKS}))")
    notebook.run(f"maps = {2 if name in ('ipyparallel', 'Dask') else 15}")  # These take seconds.
    for work, arguments in CALLS.items():
        results[work][name] = notebook.eval(f"timed({arguments})")
    if name == "loky":
        chunked = f"timed(lambda: run_map(w.tiny, {TASKS}, {{}}), lambda r: r == expected, 5)"
        tried = [notebook.eval(chunked.format(size)) for size in (30, 100, 250, 1000)]
        results["map, at the best chunk size"][name] = min(tried, key=median)
    if magic := {"nbdist": "%%prun", "ipyparallel": "%%px"}.get(name):
        results["empty cell"][name] = cell_times(notebook, f"{magic}\npass", 200)
        notebook.run(f"{magic}\nimport os")
        results["50,000 lines a rank"][name] = cell_times(
            notebook,
            f"{magic}\n{PRINTING}",
            3,
            lambda cell: len(re.findall(r"\b49999\b", cell.text)) >= 2,
        )
    if name == "nbdist":
        results["empty cell"]["floor"] = cell_times(notebook, "pass", 200)
        measure_idle(notebook)
        measure_training(notebook)
        measure_speed_up(notebook)


def measure_idle(notebook):
    processes = notebook.process.children(recursive=True)
    used = lambda: sum(sum(process.cpu_times()[:2]) for process in processes)  # noqa: E731
    before = used()
    time.sleep(10)
    results["idle, % of a core a rank"]["nbdist"] = [(used() - before) / 10 / 2 * 100]


def measure_training(notebook):
    """In turns, so that a change in the machine's speed hits both alike."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", workloads.__file__]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    rates = {"nbdist": [], "floor": []}
    with subprocess.Popen(torchrun, env=ENVIRONMENT, **pipes) as script:
        for _ in range(21):
            print(file=script.stdin, flush=True)
            rates["floor"].append(float(script.stdout.readline()))
            notebook.run("widget = pool.widget()\ndisplay(widget)")
            rates["nbdist"].append(notebook.ranks("w.ddp_steps_per_second(device)")[0])
            notebook.run("widget.close()")
    results["DDP steps a second"] = {name: found[1:] for name, found in rates.items()}


def measure_speed_up(notebook):
    batches = 16
    total = sum(map(workloads.monte_carlo, range(batches)))
    fold = f"map_reduce(w.monte_carlo, operator.add, 0, args_list=[(i,) for i in range({batches})])"

    def on_ranks(ranks):
        work = f"lambda: pool.options(ranks={ranks}).{fold}, lambda r: r == {total}"
        return notebook.eval(f"timed({work}, 1, 0)")[0]

    def bare(count):
        code = (
            "import time; from benchmarks.workloads import monte_carlo as f\n"
            "started = time.time(); n = sum(map(f, range({}, {}, {}))); print(n, time.time() - started)"
        )
        processes = [python(code.format(index, batches, count)) for index in range(count)]
        sums, times = zip(*(map(float, p.communicate()[0].split()) for p in processes), strict=True)
        assert sum(sums) == total
        return max(times)

    pairs = [(on_ranks([0]) / on_ranks([0, 1]), bare(1) / bare(2)) for _ in range(5)]
    results["Monte Carlo speed-up"] = dict(
        zip(("nbdist", "floor"), zip(*pairs, strict=True), strict=True)
    )


def bare_start(size=2, backend="gloo"):
    """They meet in a file, since one that comes before a TCP store waits before it tries again."""

    def start():
        group = f"{backend!r}, 'file://{folder}/store', rank={{0}}, world_size={size}"
        code = f"import os, benchmarks.workloads as w; w.join({group}); print(w.first_all_reduce({{0}}), flush=True); os._exit(0)"
        running.extend(python(code.format(rank)) for rank in range(size))
        return [float(process.stdout.readline()) for process in running]

    running = []
    with tempfile.TemporaryDirectory() as folder:
        (taken,) = timed(start, lambda totals: totals == [size] * size, 1, 0)
        for process in running:
            process.communicate()
    return taken


def measure_floors():
    data, read = workloads.payload(256), workloads.read
    results["send 256 MiB to both"]["floor"] = timed(
        lambda: read(data.clone()), lambda r: r == 2, 5
    )
    results["fetch 256 MiB from each"]["floor"] = timed(
        lambda: [(read(x), x) for x in (data.clone(), data.clone())], lambda r: r[1][0] == 2, 5
    )

    clock = "import IPython, time; shell = IPython.InteractiveShell(); t = time.time(); {}; print(time.time() - t)"
    for name, code in (
        ("nbdist", "shell.run_line_magic('load_ext', 'nbdist')"),
        ("floor", "import torch"),
    ):
        times = [float(python(clock.format(code)).communicate()[0]) for _ in range(3)]
        results["%load_ext, against import torch"][name] = times


PEERS = ["ipyparallel", "loky", "Dask"]
# The work, what nbdist's median is divided by (the least of these), and the ratio's bound.
TARGETS = [
    ("%load_ext, against import torch", ["floor"], "<=", 1 / 10),
    ("start to first all-reduce", ["floor"], "<=", 1.1),
    ("start to first all-reduce", ["ipyparallel"], "<=", 1 / 2.5),
    ("empty cell", ["ipyparallel"], "<=", 0.7),
    ("empty call", ["ipyparallel"], "<=", 0.6),
    ("send 256 MiB to both", PEERS, "<=", 1 / 2.5),
    ("send 256 MiB to both", ["Dask"], "<=", 1 / 4),
    ("fetch 256 MiB from each", PEERS, "<=", 1 / 3),
    ("map 2,000 tiny tasks", PEERS, "<=", 1 / 10),
    ("Monte Carlo speed-up", ["floor"], ">=", 0.97),
    ("DDP steps a second", ["floor"], ">=", 0.99),
    ("50,000 lines a rank", ["ipyparallel"], "<=", 1),
    ("idle, % of a core a rank", [], "<=", 1),
]
IN_TURNS = ("Monte Carlo speed-up", "DDP steps a second")  # So each pair gives a ratio.
PLAIN_NUMBERS = (*IN_TURNS, "idle, % of a core a rank")


def report():
    columns = ["nbdist", *PEERS, "floor"]
    rows = []
    for work, found in results.items():
        unit = "{:.3g}".format if work in PLAIN_NUMBERS else seconds
        cells = [summary(found[name], unit) if any(found.get(name, ())) else "" for name in columns]
        rows.append([work, *cells])
    print_table(["work", *columns], rows)
    rows = []
    for work, others, sign, bound in TARGETS:
        medians = {name: median(values) for name, values in results[work].items()}
        against = min(others, key=medians.get, default="")
        ratio = medians["nbdist"] / medians.get(against, 1)
        if work in IN_TURNS:
            ratio = median(map(operator.truediv, results[work]["nbdist"], results[work]["floor"]))
        met = ratio <= bound if sign == "<=" else ratio >= bound
        rows.append(
            [work, against, f"{ratio:.3f}", f"{sign} {bound:.2f}", "met" if met else "missed"]
        )
    print_table(["work", "against", "ratio", "target", ""], rows)


if __name__ == "__main__":
    measure_floors()
    for name, how in TOOLKITS.items():
        measure_toolkit(name, how)
    report()
