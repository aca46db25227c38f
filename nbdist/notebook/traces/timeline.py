"""A lane for each rank: an SVG image, so that a saved notebook shows it, or lines of text."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

import numpy
from numpy.typing import NDArray

from nbdist.notebook.traces.breakdown import Lane
from nbdist.notebook.units import duration
from nbdist.values import spans
from nbdist.wire.traces import Activity

# An image cannot see the theme, so these all read on both white and black.
COLOURS = {
    Activity.COMPUTE: "#2f8be6",
    Activity.COMMUNICATION: "#17a589",
    Activity.WAITING: "#f0a43a",
    Activity.LOADING: "#d63a72",
    Activity.COMPILING: "#9a6fdb",
    Activity.IDLE: "#85858540",
}
_INK = "#858585"
_LETTERS = dict(zip(Activity, "#=wLC.", strict=True))
_STEPS = 6  # More would be too narrow to read.
_LEFT, _WIDTH, _RIGHT, _TOP = 56, 680, 24, 26
_TEXT_WIDTH = 72

Lanes = Mapping[int, Lane]


def _extent(lanes: Lanes) -> tuple[float, float]:
    """Its first steps, unless the ranks compile, which they do in only some."""
    compiles = any(lane.share(Activity.COMPILING) for lane in lanes.values())
    ends = (
        lane.end if compiles or not lane.steps else lane.steps[: _STEPS + 1][-1]
        for lane in lanes.values()
    )
    start = min(lane.start for lane in lanes.values())
    return start, max(*ends, start + 1e-6)


def _columns(lane: Lane, start: float, end: float, count: int) -> NDArray[numpy.float64]:
    """For each activity, its share of each column."""
    edges = numpy.linspace(start, end, count + 1)
    rows = [numpy.diff(spans.before(lane.activities[activity], edges)) for activity in Activity]
    return numpy.array(rows) * count / (end - start)


def shown(lanes: Lanes) -> list[Activity]:
    compiles = any(lane.share(Activity.COMPILING) for lane in lanes.values())
    return [activity for activity in Activity if compiles or activity is not Activity.COMPILING]


def text(lanes: Lanes) -> str:
    start, end = _extent(lanes)
    letters, width = [*_LETTERS.values()], len(str(max(lanes)))
    lines = []
    for rank, lane in lanes.items():
        columns = _columns(lane, start, end, _TEXT_WIDTH).T
        marks = "".join(letters[c.argmax()] if c.sum() > 0.5 else " " for c in columns)
        lines.append(f"rank {rank:<{width}} |{marks}|")
    legend = "  ".join(f"{_LETTERS[activity]} {activity.value}" for activity in shown(lanes))
    return "\n".join([*lines, f"{duration(end - start)} across:  {legend}"])


def svg(lanes: Lanes) -> str:
    start, end = _extent(lanes)
    height, pitch = (24, 29) if len(lanes) <= 8 else (12, 15)
    parts, bottom = [], _TOP + pitch * len(lanes)
    x = _LEFT
    for activity in shown(lanes):
        parts.append(f'<path d="M{x} 5h11v11h-11z" fill="{COLOURS[activity]}"/>')
        parts.append(f'<text x="{x + 15}" y="15">{activity.value}</text>')
        x += 34 + round(5.9 * len(activity.value))
    for row, (rank, lane) in enumerate(lanes.items()):
        y = _TOP + row * pitch
        parts.append(
            f'<text x="{_LEFT - 7}" y="{y + height / 2 + 4}" text-anchor="end">rank {rank}</text>'
            f'<g class="rank-{rank}" transform="translate({_LEFT} {y})" '
            f'shape-rendering="crispEdges">{"".join(_lane(lane, start, end, height))}</g>'
        )
    parts += _axis(next(iter(lanes.values())), start, end, bottom)
    size = _LEFT + _WIDTH + _RIGHT, bottom + 36
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" '
    ).format(*size) + (
        f'font-family="system-ui, sans-serif" font-size="11" fill="{_INK}">{"".join(parts)}</svg>'
    )


def _lane(lane: Lane, start: float, end: float, height: int) -> Iterator[str]:
    """Where a column holds several activities, each gets its share of the height."""
    tops = (_columns(lane, start, end, _WIDTH // 2).cumsum(axis=0) * height).round().astype(int)
    for activity, low, high in zip(Activity, [0 * tops[0], *tops[:-1]], tops, strict=True):
        path, x = "", 0
        for (floor, top), run in itertools.groupby(zip(low.tolist(), high.tolist(), strict=True)):
            width = 2 * len(list(run))
            path += f"M{x} {height - top}h{width}v{top - floor}h-{width}z" if top > floor else ""
            x += width
        if path:
            yield f'<path d="{path}" fill="{COLOURS[activity]}"/>'


def _axis(lane: Lane, start: float, end: float, y: int) -> Iterator[str]:
    def at(time: float) -> float:
        return round(_LEFT + _WIDTH * (time - start) / (end - start), 1)

    steps = [time for time in lane.steps if time <= end]
    ticks = "".join(f"M{at(time)} {_TOP - 3}V{y + 12}" for time in steps)
    yield f'<path d="{ticks}M{_LEFT} {y + 15}v4h{_WIDTH}v-4" stroke="{_INK}" fill="none"/>'
    for number, (left, right) in enumerate(itertools.pairwise(steps), lane.trace.first_step):
        if at(right) - at(left) > 48:
            middle = at((left + right) / 2)
            yield f'<text x="{middle}" y="{y + 10}" text-anchor="middle">step {number}</text>'
    across = duration(end - start)
    yield f'<text x="{_LEFT + _WIDTH / 2}" y="{y + 32}" text-anchor="middle">{across}</text>'
