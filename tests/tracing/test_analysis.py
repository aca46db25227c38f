"""The pure parts. The GPU traces here are built from the profiler's format, and are not recorded."""

import asyncio
import gzip
import json
import re
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbdist.engine.tracing.reduction import Recorded, chrome_events, reduce
from nbdist.engine.tracing.schedule import Schedule, Window
from nbdist.notebook.traces.breakdown import break_down
from nbdist.notebook.traces.report import render
from nbdist.notebook.traces.verdict import verdict
from nbdist.pool.traces import offset
from nbdist.values import spans
from nbdist.wire.traces import Activity, Ending

PAIRS = st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), max_size=6)


@given(PAIRS, PAIRS)
def test_spans_behave_as_sets(first, second):
    def points(pairs):
        return {n for start, end in pairs for n in range(int(start), int(end))}

    a, b = spans.union(first), spans.union(second)
    assert points(spans.without(a, b)) == points(first) - points(second)
    assert points(spans.within(a, b)) == points(first) & points(second)
    assert spans.length(a) == spans.before(a, [99])[0] == len(points(first))
    assert list(spans.contain(a, range(20))) == [n in points(first) for n in range(20)]


def follow(*parts):
    """Each part is seconds of busy Python, and whether a step ends it."""
    state = {"on": True, "recorded": 0}
    schedule = Schedule(0, 0, lambda on: state.update(on=on) or True)
    ticks = 0
    for seconds, is_step in parts:
        for _ in range(round(seconds * 100)):
            ticks += 1
            state["recorded"] += state["on"]
            schedule.tick(ticks / 100, ticks / 100)
        if is_step:
            schedule.step(ticks / 100, ticks / 100)
    window = schedule.result(ticks / 100, Ending.FINISHED)
    steps = (window.first_step, len(window.steps) - 1) if window.steps else None
    return round(window.start, 1), steps, state["recorded"] / 100


@pytest.mark.parametrize(
    ("parts", "start", "steps", "most_recorded"),
    [
        ([(0.3, False)], 0, None, 0.3),
        ([(100, False)], 30, None, 1.6),
        ([(0.01, True)] * 5000, 0, (4, 30), 0.4),
        ([(60, False), *[(0.2, True)] * 100], 60.6, (4, 3), 3),
        ([(1, True)] * 2, 1, (2, 1), 1.6),
        ([(1.5, True)] * 100, 3, (3, 1), 5),
        ([(25, True)] * 9, 25, None, 6),
        ([*[(0.1, True)] * 5, (100, False)], 0.3, (4, 2), 2),
        ([(0.1, True), (9, False), *[(0.1, True)] * 100], 9.4, (5, 8), 4),
    ],
)
def test_the_window_is_bounded_and_past_the_warm_up(parts, start, steps, most_recorded):
    *found, recorded = follow(*parts)
    assert found == [start, steps] and recorded <= most_recorded


def test_steps_are_those_of_the_optimizer_that_goes_on_and_no_window_spans_a_hold():
    schedule = Schedule(0, 0, lambda on: True)
    schedule.step(0, 0, taker=1)
    for now in (*range(1, 13), *range(100, 108)):
        schedule.step(now, 0, taker=2)
        if now == 12:
            schedule.hold(now, 0)
    window = schedule.result(999, Ending.FINISHED)
    assert (window.first_step, window.steps) == (16, [*range(102, 108)])


class Gpu:
    """Plays a rank's Python and its GPU, in milliseconds. Its clock reads `skew` seconds at 0."""

    def __init__(self, skew=0):
        self.skew, self.now, self.free, self.events, self.samples = skew, 0, 0, [], []
        self.steps = [skew]

    def event(self, category, name, start, length, **details):
        pid, tid = (0, 7) if category == "kernel" else (50, 50)
        times = {"ts": start * 1000, "dur": length * 1000}
        self.events.append({"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, "args": details, **times})  # fmt: skip

    def python(self, length, line=2):
        self.samples.append((self.skew + (self.now + length / 2) / 1000, (("<prun In[1] 0>", line, "<module>"),)))  # fmt: skip
        self.now += length

    def kernel(self, length, name="gemm", until=0, overlapped=0, **details):
        number, start = len(self.events), max(self.now + 0.01, self.free - overlapped)
        self.event("cuda_runtime", "cudaLaunchKernel", self.now, 0.005, correlation=number)
        self.free = max(start, until) + length
        self.event("kernel", name, start, self.free - start, correlation=number, **details)
        self.python(0.02)

    def all_reduce(self, length, **options):
        details = {"Collective name": "allreduce", "Process Group Name": "0"}
        self.kernel(length, "ncclDevKernel_AllReduce_Sum_f32_RING_LL", **options, **details)

    def item(self):
        wait = max(self.free - self.now, 0) + 0.01
        self.event("cpu_op", "aten::_local_scalar_dense", self.now - 0.001, wait + 0.002)
        self.event("cuda_runtime", "cudaStreamSynchronize", self.now, wait)
        self.python(wait, line=5)

    def load(self, length):
        name = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
        self.event("user_annotation", name, self.now, length)
        self.python(length, line=4)

    def run(self, step):
        for number in range(5):
            step(self, number)
            self.steps.append(self.skew + self.now / 1000)
        self.trace = {"baseTimeNanoseconds": self.skew * 10**9, "traceEvents": self.events}
        window = Window(self.steps[0], 0, self.steps[-1], steps=self.steps)
        return reduce(Recorded(self.trace, window, self.skew, self.samples, []), self.skew)


@pytest.mark.parametrize(
    ("step", "said"),
    [
        (lambda g, n: g.kernel(50), "Nothing stands out: compute takes 100%"),
        (lambda g, n: (g.load(40), g.kernel(100)), "Nothing stands out"),
        (lambda g, n: (g.kernel(50), g.item()), "Nothing stands out"),
        (lambda g, n: (g.kernel(50), g.all_reduce(50, overlapped=45)), "Nothing stands out"),
        (lambda g, n: (g.kernel(50), g.all_reduce(50)), "The run is bound by communication: it takes 50%"),
        (lambda g, n: (g.load(60), g.kernel(40), g.item()), r"ranks 0-1 spend 60% of each step loading data \(cell line 4\)"),
        (lambda g, n: [g.kernel(0.004) for _ in range(99)] + [g.item()], "The GPUs of ranks 0-1 idle for 80% of each step behind Python .* 99 kernels a step, of 4 µs"),
        (lambda g, n: (g.python(30), g.kernel(30), g.item()), r".* idle for 50% of each step behind `.item\(\)` \(cell line 5\), .* once a step"),
        (lambda g, n: (g.python(30, line=3), g.kernel(1), g.item()), r".* behind Python \(cell line 3\)"),
    ],
)  # fmt: skip
def test_what_holds_a_gpu_up(step, said):
    assert re.match(said, verdict(break_down({rank: Gpu().run(step) for rank in (0, 1)})))


def test_small_operators_on_a_cpu_rank_leave_the_time_to_python():
    def step(cpu, _):
        for _ in range(20):
            cpu.event("cpu_op", "aten::add", cpu.now, 0.1)
            cpu.python(0.4)

    assert verdict(break_down({0: Gpu().run(step)})).startswith("Python takes 75% of each step")


def straggling(ranks, slow):
    """The slow rank loads for 60 ms of each step. Every rank has a clock of its own."""

    def step(gpu, number):
        gpu.load(60 if gpu.skew == slow * 1000 else 1)
        gpu.kernel(30)
        gpu.all_reduce(10, until=100 * number + 90)
        gpu.item()

    return {rank: Gpu(skew=rank * 1000).run(step) for rank in range(ranks)}


def test_waiting_is_told_from_communication_across_clocks():
    lanes = break_down(straggling(16, slow=5))
    shares = {r: [round(100 * lanes[r].share(activity)) for activity in Activity] for r in (0, 5)}
    assert shares == {0: [30, 10, 59, 1, 0, 0], 5: [30, 10, 0, 60, 0, 0]}
    assert verdict(lanes).startswith(
        "rank 5 spends 60% of each step loading data (cell line 4), and"
    )


def test_a_steps_time_is_the_gpus_when_python_runs_ahead():
    lane = break_down({0: Gpu().run(lambda gpu, _: gpu.kernel(50))})[0]
    assert lane.step_seconds == pytest.approx(0.05, rel=0.01)


def test_notes_stay_text():
    report, _ = render(straggling(2, slow=1), ["<img src=x>"])
    assert "<img" in report["text/plain"] and "<img" not in report["text/html"]


def test_a_ranks_events_get_its_own_processes_and_the_shared_clock():
    gpu = Gpu(skew=1000)
    gpu.run(lambda gpu, _: (gpu.kernel(50), gpu.item()))
    events = json.loads(b"[%s]" % gzip.decompress(chrome_events(gpu.trace, 998, 3, 2, 2.12)))
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    kernels = [(names[e["pid"]], round(e["ts"] / 1000)) for e in events if e["name"] == "gemm"]
    assert kernels == [("rank 3 GPU", 2000), ("rank 3 GPU", 2050), ("rank 3 GPU", 2100)]


def test_a_clocks_offset_comes_from_its_quickest_reading(monkeypatch):
    now, trips = [0], iter([(9, 1), (1, 1), *[(1, 7)] * 6])

    async def read():
        there, back = next(trips)
        now[0] += there + back
        return now[0] - back + 500

    monkeypatch.setattr(time, "time", lambda: now[0])
    assert asyncio.run(offset(read)) == 500
