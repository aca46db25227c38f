"""Timing in a real kernel, and tables of the results."""

import contextlib
import os
import socket
import statistics
import tempfile
import time
from pathlib import Path

from tests.kernel import Kernel

_PATH = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join(_PATH), "OMP_NUM_THREADS": "1"}


@contextlib.contextmanager
def kernel():
    with tempfile.TemporaryDirectory() as folder:
        made = Kernel(Path(folder), ENVIRONMENT)
        try:
            made.run("import operator, os, time\nfrom benchmarks.measure import timed")
            yield made
        finally:
            made.close()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def timed(work, check, repeats, warm_up=1):
    """Seconds for each of `repeats` calls. Every result must pass `check`, outside the timing."""
    times = []
    for _ in range(warm_up + repeats):
        started = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - started)
        assert check(result), result
        del result
    return times[warm_up:]


def seconds(value):
    return f"{value:.3g} s" if value >= 1 else f"{value * 1000:.3g} ms"


def summary(values, unit=seconds):
    """The median, and half the interquartile range as a share of it."""
    middle = statistics.median(values)
    if len(values) < 2:
        return unit(middle)
    low, _, high = statistics.quantiles(values, method="inclusive")
    return f"{unit(middle)} ±{(high - low) / 2 / middle:.0%}"


def print_table(head, rows):
    for row in (head, ["---"] * len(head), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)
