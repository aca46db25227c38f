"""Planted causes on CPU ranks. Their compute is an operator that sleeps, so load does not skew it."""

import gzip
import json
import re
from xml.etree import ElementTree

import pytest

SETUP = """%%prun
import os, time
from torch.utils.data import DataLoader
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
library = torch.library.Library("planted", "DEF")
library.define("work(float seconds) -> ()")
library.impl("work", time.sleep, "CompositeExplicitAutograd")
def step(seconds=0.02):
    torch.ops.planted.work(seconds)
    optimizer.zero_grad(); model(torch.ones(4)).sum().backward(); optimizer.step()
def loader(seconds): return DataLoader(range(6), collate_fn=lambda _: time.sleep(seconds))
"""


@pytest.fixture(scope="module")
def kernel(kernel):
    kernel.run(SETUP)
    return kernel


@pytest.mark.parametrize(
    ("code", "verdict"),
    [
        ("for _ in range(6): step(0.15)", "Nothing stands out"),
        ("\n\nfor _ in loader(0.15 * rank):\n    step()", r"rank 1 spends \d+% of each step loading data \(cell line 4\), and the others wait for it"),
        ("for _ in loader(0.15): step()", r"ranks 0-1 spend \d+% of each step loading data \(cell line 2\)\. "),
        ("for _ in range(6): step(0.02 if rank else 0.15)", "The work is uneven: rank 0 spends"),
        ("torch.ops.planted.work(0.1 + 0.5 * rank)", "The work is uneven: rank 1 spends"),
        ("for n in range(7): step(0.15 * ((n + rank) % 2))", "The ranks wait for one another .* take turns"),
        ("for _ in range(6):\n    step()\n    time.sleep(0.15)", r"ranks 0-1 spend .* outside torch \(cell line 4: `time.sleep"),
        ("x = torch.ones(1)\nfor _ in range(6):\n    dist.recv(x, 0) if rank else (torch.ops.planted.work(0.1), dist.send(x, 1))\n    nbdist.pause_point()", "The work is uneven: rank 0 spends .* of each step"),
        ("x = torch.empty(1 << 23)\nfor _ in range(6): dist.all_reduce(x); step(0)", "The run is bound by communication"),
        ("f = torch.compile(lambda x: x + 1, backend='eager', dynamic=False)\nfor n in range(7): f(torch.ones(n + 2)); step(0)", "Recompilation: .* 4 times, last for `<lambda>`: tensor 'x' size mismatch"),
    ],
)  # fmt: skip
def test_a_planted_cause_gets_its_verdict(kernel, code, verdict):
    cell = kernel.run(f"%%prun --trace\n{code}")
    assert re.search(f"(?m)^{verdict}", cell.displayed), cell.displayed
    assert not cell.stderr


def test_a_long_loop_is_recorded_in_part_shown_and_written_on_one_clock(kernel):
    cell = kernel.run(
        "%%prun --trace t.json.gz --out last\nfor n in range(50): step(0.004 * rank)\nn"
    )
    report, image = (shown["data"] for shown in cell.of("display_data"))
    last = int(re.search(r"Recorded steps 4 to (\d+)", report["text/plain"])[1])
    assert last <= 33 and "<table" in report["text/html"] and kernel.eval("list(last)") == [49] * 2
    assert len(ElementTree.fromstring(image["image/svg+xml"]).findall("{*}g")) == 2
    assert image["text/plain"].startswith("rank 0 |")

    events = json.loads(gzip.decompress((kernel.folder / "t.json.gz").read_bytes()))["traceEvents"]
    names = {e["args"]["name"]: e["pid"] for e in events if e["name"] == "process_name"}
    assert list(names) == ["rank 0 CPU", "rank 1 CPU"]
    # The calls, since gloo's own event for the step before may end inside one rank's window.
    zero, one = (
        sorted(e["ts"] for e in events if (e["name"], e["pid"]) == ("c10d::allreduce_", pid))
        for pid in names.values()
    )
    assert last - 3 <= len(zero) <= 32
    assert zero[0] < one[1] and one[0] < zero[1]  # Neither can be a whole step ahead.


@pytest.mark.parametrize(
    ("flags", "mistake", "error"),
    [
        ("", "1 / rank; step()", "RankError"),
        ("", "if rank: step()", "DeadlockError"),
        ("--timeout 2", "time.sleep(600)", "KeyboardInterrupt"),
    ],
)
def test_a_cell_that_fails_still_shows_its_trace(kernel, flags, mistake, error):
    cell = kernel.run(f"%%prun --trace {flags}\nfor _ in range(5): step(0)\n{mistake}", error)
    assert "Recorded steps 4 to 5" in cell.displayed


def test_waiting_for_a_rank_that_failed_is_not_communication(kernel):
    code = "dist.recv(torch.ones(1), 0) if rank else torch.ops.planted.work(1) or 1 / 0"
    assert "the others wait for it" in kernel.run(f"%%prun --trace\n{code}", "RankError").displayed


def test_background_cells_each_get_their_own(kernel):
    cells = [
        kernel.run(f"%%prun --background --trace\nfor _ in range({n}): step()") for n in (4, 5)
    ]
    kernel.until(lambda: all("across" in cell.displayed for cell in cells))
    assert "step 4 " in cells[0].displayed and "steps 4 to 5" in cells[1].displayed


def test_another_profiler_is_refused_and_works_afterwards(kernel):
    own = "with torch.profiler.profile() as own: step()\nlen(own.events()) > 0"
    assert "only one profiler" in kernel.run(f"%%prun --trace\n{own}", "RankError").traceback
    assert kernel.ranks(own) == [True, True]
    kernel.run("%%prun\nown = torch.profiler.profile(); own.start()")
    assert "running on this rank already" in kernel.run("%%prun --trace\n1", "RankError").traceback
    kernel.run("%%prun\nown.stop()")


@pytest.mark.parametrize(
    "flags", ["--trace /no/such/folder/t.json", "--trace .", "--trace 5s", "--trace --profile"]
)
def test_wrong_flags_are_refused_before_the_cell_runs(kernel, flags):
    assert "ran" not in kernel.run(f"%%prun {flags}\nprint('ran')", "UsageError").stdout


def test_a_loaders_workers_do_not_record(kernel):
    code = """
import psutil
def grows(_):
    before, x = psutil.Process().memory_full_info().rss, torch.ones(1)
    for _ in range(30_000): x = x + 1
    return psutil.Process().memory_full_info().rss - before >> 20
kept = DataLoader(range(3), collate_fn=grows, num_workers=1, persistent_workers=True)
list(kept)"""
    kernel.run(f"%%prun --ranks 0 --trace{code}")
    assert kernel.ranks("mib = sum(kept); del kept\nmib", "--ranks 0")[0] < 10


def test_it_leaves_nothing_behind(kernel):
    code = """
import signal, threading
repr(torch.autograd.profiler._enable_profiler), repr(signal.getsignal(signal.SIGURG)), torch.autograd._profiler_enabled(), "nbdist-trace" in repr(threading.enumerate())"""
    before = kernel.ranks(code)
    during = kernel.ranks(code, "--trace")
    assert kernel.ranks(code) == before
    assert all(one != other for one, other in zip(before[0], during[0], strict=True))


def test_the_survivors_of_a_death_show_theirs(kernel):
    code = "for _ in range(5): step(0)\nos._exit(1) if rank else step()"
    shown = kernel.run(f"%%prun --trace\n{code}", "RankDiedError").displayed
    assert "rank 0 |" in shown and "rank 1 |" not in shown
    kernel.run(f"%%prun\nlibrary = None\n{SETUP.removeprefix('%%prun')}")
