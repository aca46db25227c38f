"""Puts the ranks' traces side by side, which tells waiting from communication. It is pure."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from nbdist.values import spans
from nbdist.values.spans import Spans
from nbdist.wire.traces import MESSAGE, Activity, Ending, Exchange, RankTrace


@dataclass(frozen=True)
class Lane:
    """One rank's part of the window that is reported."""

    trace: RankTrace
    start: float
    end: float
    steps: tuple[float, ...]
    activities: dict[Activity, Spans]

    @property
    def seconds(self) -> float:
        return sum(map(spans.length, self.activities.values()))

    @property
    def step_seconds(self) -> float | None:
        return (self.end - self.start) / (len(self.steps) - 1) if self.steps else None

    def share(self, activity: Activity) -> float:
        return spans.length(self.activities[activity]) / (self.seconds or 1)


def break_down(traces: Mapping[int, RankTrace]) -> dict[int, Lane]:
    boundaries = min(len(trace.steps) for trace in traces.values())
    ends = _ends(traces, boundaries)
    latest_start = max(trace.start for trace in traces.values())
    peers = _Peers(traces)
    lanes = {}
    for rank, trace in sorted(traces.items()):
        whole = spans.union([trace.start, ends[rank]])
        own = {activity: spans.within(when, whole) for activity, when in trace.activities.items()}
        early = spans.union([(x.start, peers.arrival(rank, x)) for x in trace.exchanges])
        waiting = spans.within(own[Activity.COMMUNICATION], early)
        own[Activity.COMMUNICATION] = spans.without(own[Activity.COMMUNICATION], waiting)
        if not boundaries:  # Starting the profiler takes one rank longer than another.
            waiting = spans.without(waiting, spans.union([trace.start, latest_start]))
        own[Activity.WAITING] = waiting
        lanes[rank] = Lane(trace, trace.start, ends[rank], trace.steps[:boundaries], own)
    longest = max(lane.seconds for lane in lanes.values())
    return {rank: _padded(lane, longest) for rank, lane in lanes.items()}


def _ends(traces: Mapping[int, RankTrace], boundaries: int) -> dict[int, float]:
    """The same steps on each rank, or else the time until the first window ends."""
    if boundaries:
        return {rank: trace.steps[boundaries - 1] for rank, trace in traces.items()}
    limits = [t.end for t in traces.values() if t.ending is not Ending.FINISHED]
    return {
        rank: min(end for end in (trace.end, *limits) if end > trace.start or end == trace.end)
        for rank, trace in traces.items()
    }


def _padded(lane: Lane, seconds: float) -> Lane:
    """A rank that has finished the cell waits for those that have not."""
    if lane.trace.ending is not Ending.FINISHED or lane.end < lane.trace.end:
        return lane
    end = lane.end + seconds - lane.seconds
    waiting = spans.union(lane.activities[Activity.WAITING], [lane.end, end])
    return Lane(lane.trace, lane.start, end, (), lane.activities | {Activity.WAITING: waiting})


class _Peers:
    """Finds the other ranks' parts in an exchange.

    gloo's events name no group or number. But the parts overlap, and end at nearly the same time.
    A wrong match then miscounts no more than the transfer itself.
    """

    def __init__(self, traces: Mapping[int, RankTrace]) -> None:
        self._traces = traces
        self._alike: dict[tuple[str, str], dict[int, list[tuple[float, float]]]] = defaultdict(dict)
        for rank, trace in traces.items():
            for x in sorted(trace.exchanges, key=lambda x: x.end):
                self._alike[x.name, x.group].setdefault(rank, []).append((x.end, x.start))

    def arrival(self, rank: int, own: Exchange) -> float:
        """When the last peer joined in."""
        parts = []
        for peer, theirs in self._alike[own.name, own.group].items():
            index = bisect.bisect(theirs, (own.end,))
            near = theirs[max(index - 1, 0) : index + 1] if peer != rank else []
            near = [(end, start) for end, start in near if start <= own.end and end >= own.start]
            parts += sorted((abs(end - own.end), start) for end, start in near)[:1]
        if parts:
            return min(parts)[1] if own.name == MESSAGE else max(start for _, start in parts)
        # Nobody came, if we would have seen them. A message that was sent before takes no time.
        others = (trace for peer, trace in self._traces.items() if peer != rank)
        seen = any(own.start <= t.end or t.ending is not Ending.FULL for t in others)
        seen &= all(trace.start <= own.end for trace in self._traces.values())
        return own.end if seen else own.start
