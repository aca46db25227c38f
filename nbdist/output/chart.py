"""The chart of `nbdist.log`: an SVG image, so that a saved notebook needs nothing to show it."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator
from html import escape
from typing import Literal, NamedTuple

MAX_POINTS = 400
MAX_PANELS = 12
MAX_ITEMS = 256
_MAX_NAMED = 32  # Items in the legend. Beyond that, pens repeat.

_WIDTH, _HEIGHT, _COLUMNS = 380, 200, 2
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 18, 28, 24
_LEGEND_WIDTH, _LEGEND_HEIGHT = 76, 18
_LARGEST = 1e300  # Beyond it, the range of an axis would overflow.
# An image cannot see the theme, so these all read on both white and black.
_INK = "#858585"
_COLOURS = ("#2f8be6", "#ee7733", "#17a589", "#e5487f", "#9a6fdb", "#b59a00", "#2bb3d1", "#a9715c")
_DASHES = ("none", "6 3", "2 3", "8 3 2 3")

Point = tuple[float, float]


class Source(NamedTuple):
    """What a line stands for."""

    kind: Literal["rank", "item"]
    number: int


class Series:
    """One line's values of one name. Past MAX_POINTS, neighbours are averaged."""

    def __init__(self) -> None:
        self.count = 0
        self.last = math.nan
        self._points: list[Point] = []
        self._open: list[Point] = []
        self._stride = 1

    def add(self, step: float | None, value: float) -> None:
        self._open.append((self.count if step is None else step, value))
        self.count += 1
        self.last = value
        if len(self._open) == self._stride:
            self._points.append(_mean(self._open))
            self._open = []
        if len(self._points) == MAX_POINTS:
            self._points = [_mean(self._points[i : i + 2]) for i in range(0, MAX_POINTS, 2)]
            self._stride *= 2

    @property
    def points(self) -> list[Point]:
        return self._points + ([_mean(self._open)] if self._open else [])


class Chart:
    def __init__(self) -> None:
        self._panels: dict[str, dict[Source, Series]] = {}
        self._items: set[int] = set()
        self._has_more_items = False

    def add(
        self,
        rank: int,
        step: float | None,
        values: dict[str, float],
        item: int | None = None,
        *,
        starts: bool = False,
    ) -> None:
        """An item that `starts` a second time is being retried, and its lines begin again."""
        source = Source("rank", rank) if item is None else Source("item", item)
        if item is not None:
            if item not in self._items and len(self._items) == MAX_ITEMS:
                self._has_more_items = True
                return
            self._items.add(item)
            for panel in self._panels.values() if starts else ():
                panel.pop(source, None)
        for name, value in values.items():
            self._panels.setdefault(name, {}).setdefault(source, Series()).add(step, value)

    def text(self) -> str:
        """The last values, for where an image cannot be shown."""
        lines = []
        for name, panel in self._panels.items():
            named, more = _legend(panel)
            lasts = (f"[{_label(s).removeprefix('rank ')}] {panel[s].last:.6g}" for s in named)
            lines.append(f"{name}: {'  '.join(lasts)}" + (f"  and {more} more" if more else ""))
        return "\n".join(lines)

    def svg(self) -> str:
        panels = list(self._panels.items())[:MAX_PANELS]
        named, unnamed = _legend({source for _, panel in panels for source in panel})
        width = _WIDTH * min(len(panels), _COLUMNS)
        top = _HEIGHT * math.ceil(len(panels) / _COLUMNS)
        parts = [
            f'<g transform="translate({i % _COLUMNS * _WIDTH} {i // _COLUMNS * _HEIGHT})">'
            f"{''.join(_panel(name, panel))}</g>"
            for i, (name, panel) in enumerate(panels)
        ]
        across = max(1, (width - _LEFT) // _LEGEND_WIDTH)
        height = top + _LEGEND_HEIGHT * math.ceil(len(named) / across) + 4
        for i, source in enumerate(named):
            x, y = _LEFT + i % across * _LEGEND_WIDTH, top + 10 + i // across * _LEGEND_HEIGHT
            parts.append(f'<path d="M{x} {y}h16" {_pen(source)}/>')
            parts.append(_text(x + 21, y + 4, _label(source)))
        more = len(self._panels) - len(panels)
        for applies, remark in (
            (unnamed, f"and {unnamed} more items"),
            (self._has_more_items, f"items after the first {MAX_ITEMS} are in pool.metrics"),
            (more, f"{more} more in pool.metrics"),
        ):
            if applies:
                height += _LEGEND_HEIGHT
                parts.append(_text(_LEFT, height - 6, remark))
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="system-ui, sans-serif" font-size="11" '
            f'fill="{_INK}">{"".join(parts)}</svg>'
        )


class _Axis:
    def __init__(self, values: list[float], start: float, end: float) -> None:
        low, high = min(values, default=0.0), max(values, default=0.0)
        if high - low <= max(abs(high) * 1e-9, 1 / _LARGEST):
            margin = abs(high) / 10 if abs(high) > 1 / _LARGEST else 1.0
            low, high = low - margin, high + margin
        self._low, self._high, self._start, self._end = low, high, start, end

    def place(self, value: float) -> float:
        share = (value - self._low) / (self._high - self._low)
        return round(self._start + share * (self._end - self._start), 1)

    def ticks(self) -> list[float]:
        rough = (self._high - self._low) / 5
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next((unit * factor for factor in (1, 2, 5) if unit * factor >= rough), unit * 10)
        first, last = math.ceil(self._low / step), math.floor(self._high / step)
        return [index * step for index in range(first, last + 1)]


def _legend(sources: Collection[Source]) -> tuple[list[Source], int]:
    """Those to name, and how many are left."""
    ranks = sorted(source for source in sources if source.kind == "rank")
    named = ranks + sorted(source for source in sources if source.kind == "item")[:_MAX_NAMED]
    return named, len(sources) - len(named)


def _label(source: Source) -> str:
    return f"{source.kind} {source.number}"


def _caption(panel: dict[Source, Series]) -> str:
    """Ranks share a job, so their mean counts. Items compete, so their range does."""
    lasts = [series.last for series in panel.values()] or [math.nan]
    if len(lasts) == 1:
        return f"latest {lasts[0]:.4g}"
    if all(source.kind == "rank" for source in panel):
        return f"latest mean {sum(lasts) / len(lasts):.4g}"
    numbers = [last for last in lasts if not math.isnan(last)] or lasts
    return f"latest {min(numbers):.3g} to {max(numbers):.3g}"


def _panel(name: str, panel: dict[Source, Series]) -> Iterator[str]:
    lines = {source: series.points for source, series in sorted(panel.items())}
    drawn = [point for points in lines.values() for point in points if _is_drawable(point)]
    right, bottom = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM
    xs = _Axis([x for x, _ in drawn], _LEFT, right)
    ys = _Axis([y for _, y in drawn], bottom - 4, _TOP)
    yield _text(_LEFT, 16, name[:22], 'font-size="13" font-weight="600"')
    yield _text(right, 16, _caption(panel), 'text-anchor="end"')
    for tick in ys.ticks():
        yield f'<path d="M{_LEFT} {ys.place(tick)}H{right}" stroke="{_INK}" opacity=".22"/>'
        yield _text(_LEFT - 6, ys.place(tick) + 4, f"{tick:.5g}", 'text-anchor="end"')
    yield f'<path d="M{_LEFT} {bottom}H{right}" stroke="{_INK}" opacity=".6"/>'
    for tick in xs.ticks():
        yield _text(xs.place(tick), bottom + 15, f"{tick:.7g}", 'text-anchor="middle"')
    for source, points in lines.items():
        path, joined = [], False
        for x, y in points:
            if _is_drawable((x, y)):  # A NaN leaves a gap, and "h0" makes a lone point a dot.
                at = f"{xs.place(x)} {ys.place(y)}"
                path.append(f"L{at}" if joined else f"M{at}h0")
            joined = _is_drawable((x, y))
        pen = _pen(source, len(points) == 1)
        yield f'<path class="{source.kind}-{source.number}" d="{"".join(path)}" {pen}/>'


def _pen(source: Source, dot: bool = False) -> str:
    lap, colour = divmod(source.number, len(_COLOURS))
    return (
        f'fill="none" stroke="{_COLOURS[colour]}" stroke-width="{5 if dot else 1.6}" '
        f'stroke-dasharray="{_DASHES[lap % len(_DASHES)]}" stroke-linecap="round" '
        'stroke-linejoin="round"'
    )


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    legal = re.sub(r"[\x00-\x1f\ud800-\udfff]", " ", text)  # XML cannot hold these at all.
    return f'<text x="{x}" y="{y}" {attributes}>{escape(legal)}</text>'


def _is_drawable(point: Point) -> bool:
    return abs(point[0]) < _LARGEST and abs(point[1]) < _LARGEST


def _mean(points: list[Point]) -> Point:
    return sum(x for x, _ in points) / len(points), sum(y for _, y in points) / len(points)
