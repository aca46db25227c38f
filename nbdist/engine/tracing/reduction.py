"""Reduces a Chrome trace from torch.profiler to what the rank did at each moment. It is pure.

On a GPU the breakdown is that of Meta's Holistic Trace Analysis: compute kernels, communication
kernels that none of those overlaps, and the rest, which is then put down to what Python was doing.
"""

from __future__ import annotations

import bisect
import gzip
import json
import linecache
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy

from nbdist.engine.tracing.schedule import Window
from nbdist.values import spans
from nbdist.values.spans import Spans
from nbdist.wire.traces import MESSAGE, Activity, Exchange, RankTrace, Stall
from nbdist.wire.traffic import Frame

Event = dict[str, Any]
Sample = tuple[float, tuple[tuple[str, int, str], ...]]  # A time, and files, lines and functions.

_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_WAITS_FOR_GPU = ("Synchronize", "cudaMemcpy")
_NOT_COMPUTE = ("autograd::", "torch::autograd::")  # These can enclose a wait for a collective.
_COLLECTIVE_CALLS = ("c10d::", "_c10d_functional::")
_STALLS = {"aten::_local_scalar_dense": "`.item()`", "aten::copy_": "a copy to or from the host"}


@dataclass(frozen=True)
class Recorded:
    """Times outside `trace` are Unix times."""

    trace: dict[str, Any]
    window: Window
    began: float
    samples: list[Sample]
    recompiles: list[tuple[float, str]]


def role(event: Event) -> str:
    category, name = event.get("cat"), event["name"]
    if category in _ON_GPU:
        return "exchange" if name.startswith("nccl") else "kernel"
    if category in ("cuda_runtime", "cuda_driver"):
        return "runtime"
    if category not in ("cpu_op", "user_annotation"):
        return ""
    if name.startswith("gloo:"):
        return "exchange"
    if name.endswith("(dynamo_timed)"):
        return "compiling"
    if name.startswith("enumerate(DataLoader)"):
        return "loading"
    if event["tid"] != event["pid"]:  # gloo's threads run operators too.
        return ""
    if name.startswith(_COLLECTIVE_CALLS):
        return "call"
    if "CompiledFxGraph" in name:
        return "operator"
    if category == "cpu_op":
        return "operator" if "::" in name and not name.startswith(_NOT_COMPUTE) else "wrapper"
    return ""


class _Events:
    """A trace's events by role, on the shared clock."""

    def __init__(self, trace: dict[str, Any], zero: float) -> None:
        self.shift = trace.get("baseTimeNanoseconds", 0) / 1e9 - zero
        self.of: dict[str, list[Event]] = defaultdict(list)
        for event in trace["traceEvents"]:
            if event.get("ph") == "X":
                self.of[role(event)].append(event)

    def pairs(self, events: Iterable[Event]) -> Spans:
        times = [(event["ts"], event["ts"] + event["dur"]) for event in events]
        return numpy.asarray(numpy.array(times, float).reshape(-1, 2) / 1e6 + self.shift)

    def spans(self, name: str) -> Spans:
        return spans.union(self.pairs(self.of[name]))


def reduce(recorded: Recorded, zero: float) -> RankTrace:
    events, window = _Events(recorded.trace, zero), recorded.window
    steps = _reached_by_gpu(events, [time - zero for time in window.steps])
    start, end = (steps[0], steps[-1]) if steps else (window.start - zero, window.end - zero)
    whole = spans.union([start, end])
    kernels = int(spans.contain(whole, events.pairs(events.of["kernel"])[:, 0]).sum())
    activities = _paint(events, whole, on_gpu=kernels > 0)
    samples = [(time - zero, lines) for time, lines in recorded.samples]
    exchanges = map(_exchange, events.of["exchange"], events.pairs(events.of["exchange"]).tolist())
    return RankTrace(
        start=start,
        end=end,
        age=window.start - recorded.began,
        ending=window.ending,
        steps=tuple(steps),
        first_step=window.first_step,
        on_gpu=kernels > 0,
        activities=activities,
        exchanges=tuple(exchanges),
        stacks={activity: _commonest(samples, when) for activity, when in activities.items()},
        kernels=kernels,
        stall=_stall(events, whole, activities[Activity.IDLE], samples) if kernels else None,
        recompiles=tuple(why for time, why in recorded.recompiles if start <= time - zero <= end),
    )


def _reached_by_gpu(events: _Events, times: list[float]) -> list[float]:
    """Python runs ahead, so a step ends when the last kernel that it launched does."""
    launches = {e["args"].get("correlation", -1): e["ts"] for e in events.of["runtime"]}
    collectives = [e for e in events.of["exchange"] if _exchange(e, [0, 0]).name != MESSAGE]
    launched = sorted(
        (launches[key] / 1e6 + events.shift, (kernel["ts"] + kernel["dur"]) / 1e6 + events.shift)
        for kernel in events.of["kernel"] + collectives
        if (key := kernel["args"].get("correlation")) in launches
    )
    ends = numpy.maximum.accumulate([-numpy.inf, *(end for _, end in launched)])
    return [max(time, float(ends[bisect.bisect(launched, (time,))])) for time in times]


def _paint(events: _Events, whole: Spans, *, on_gpu: bool) -> dict[Activity, Spans]:
    """Each moment goes to the first layer that covers it."""
    exchanges = events.spans("exchange")
    host = [
        (Activity.COMPILING, events.spans("compiling")),
        (Activity.LOADING, events.spans("loading")),
    ]
    if on_gpu:
        layers = [(Activity.COMPUTE, events.spans("kernel")), (Activity.COMMUNICATION, exchanges)]
        layers += host
    else:
        layers = [
            *host,
            (Activity.COMMUNICATION, events.spans("call")),
            (Activity.COMPUTE, events.spans("operator")),
            (Activity.COMMUNICATION, exchanges),
            (Activity.COMPUTE, events.spans("wrapper")),
        ]
    painted, rest = dict.fromkeys(Activity, spans.union()), whole
    for activity, layer in [*layers, (Activity.IDLE, whole)]:
        painted[activity] = spans.union(painted[activity], spans.within(rest, layer))
        rest = spans.without(rest, layer)
    return painted


def _exchange(event: Event, times: list[float]) -> Exchange:
    details = event.get("args", {})
    name = details.get("Collective name", event["name"].removeprefix("gloo:"))
    name = MESSAGE if name.startswith(("send", "recv")) else name.partition("(")[0]
    return Exchange(name, str(details.get("Process Group Name", "")), *times)


def _stall(events: _Events, whole: Spans, idle: Spans, samples: list[Sample]) -> Stall | None:
    """Had Python not waited, it would have been that far ahead when the GPU ran out of work."""
    calls = [e for e in events.of["runtime"] if any(part in e["name"] for part in _WAITS_FOR_GPU)]
    waits = spans.within(spans.union(events.pairs(calls)), whole)
    if not len(waits):
        return None
    idle_before = spans.before(idle, [*waits[:, 0], whole[0, 1]])
    costs = numpy.minimum(waits[:, 1] - waits[:, 0], numpy.diff(idle_before))
    found = {"a wait for the GPU": numpy.ones(len(waits), bool)}
    for operator, name in _STALLS.items():
        inside = events.pairs(e for e in events.of["operator"] if e["name"] == operator)
        found[name] = spans.contain(spans.union(inside), waits[:, 0])
        found["a wait for the GPU"] &= ~found[name]
    name = max(found, key=lambda name: costs[found[name]].sum())
    synchronizes = events.pairs(e for e in calls if "Synchronize" in e["name"])
    count = spans.contain(waits[found[name]], synchronizes.mean(axis=1)).sum()
    return Stall(name, int(count), float(costs.sum()), _commonest(samples, waits[found[name]]))


def _commonest(samples: list[Sample], when: Spans) -> tuple[Frame, ...]:
    chosen = spans.contain(when, [time for time, _ in samples])
    counts = Counter(lines for (_, lines), inside in zip(samples, chosen, strict=True) if inside)
    lines = max(counts, key=counts.__getitem__, default=())
    return tuple(Frame(*line, linecache.getline(*line[:2]).strip()) for line in lines)


def chrome_events(trace: dict[str, Any], zero: float, rank: int, start: float, end: float) -> bytes:
    """The events between two times, with process and flow ids that no other rank has."""
    shift = (trace.get("baseTimeNanoseconds", 0) / 1e9 - zero) * 1e6
    events = [event for event in trace["traceEvents"] if isinstance(event.get("pid"), int)]
    gpus = {event["pid"] for event in events if event.get("cat") in _ON_GPU}
    hosts = {event["pid"] for event in events if event.get("ph") == "X"} - gpus - {-1}
    pids = dict.fromkeys(hosts, 2 * rank + 1) | dict.fromkeys(gpus, 2 * rank + 2)
    kept: list[Event] = []
    for pid in sorted(set(pids.values())):
        name = f"rank {rank} {'CPU' if pid % 2 else 'GPU'}"
        kept.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}})
        order = {"sort_index": pid}
        kept.append({"ph": "M", "name": "process_sort_index", "pid": pid, "args": order})
    for event in events:
        time = event.get("ts", 0) + shift
        inside = start * 1e6 <= time + event.get("dur", 0) and time <= end * 1e6
        if event["pid"] in pids and (
            event["name"] == "thread_name" if event["ph"] == "M" else inside
        ):
            kept.append(event | {"pid": pids[event["pid"]], "ts": round(max(time, 0), 3)})
            if isinstance(event.get("id"), int):
                kept[-1]["id"] += rank << 32
    return gzip.compress(json.dumps(kept, separators=(",", ":"))[1:-1].encode(), compresslevel=1)
