"""Sets of time spans, as arrays with a start and an end in each row."""

from __future__ import annotations

from typing import Any

import numpy
from numpy.typing import NDArray

Spans = NDArray[numpy.float64]  # In order, and apart.


def union(*parts: Any) -> Spans:
    """Each part holds pairs, in any order."""
    arrays = [numpy.array(part, float).reshape(-1, 2) for part in parts]
    pairs = numpy.concatenate([numpy.empty((0, 2)), *arrays])
    pairs = pairs[pairs[:, 1] > pairs[:, 0]]
    if not len(pairs):
        return pairs
    pairs = pairs[pairs[:, 0].argsort()]
    reach = numpy.maximum.accumulate(pairs[:, 1])
    gap = pairs[1:, 0] > reach[:-1]
    return numpy.column_stack([pairs[numpy.r_[True, gap], 0], reach[numpy.r_[gap, True]]])


def _outside(spans: Spans) -> Spans:
    return numpy.concatenate([[-numpy.inf], spans.ravel(), [numpy.inf]]).reshape(-1, 2)


def without(spans: Spans, other: Spans) -> Spans:
    return union(_outside(union(_outside(spans), other)))


def within(spans: Spans, other: Spans) -> Spans:
    return without(spans, _outside(other))


def length(spans: Spans) -> float:
    return float((spans[:, 1] - spans[:, 0]).sum())


def before(spans: Spans, times: Any) -> NDArray[numpy.float64]:
    """How much of the spans lies before each of the times."""
    if not len(spans):
        return numpy.zeros(len(times))
    ends = numpy.cumsum(spans[:, 1] - spans[:, 0])
    totals = numpy.column_stack([numpy.r_[0, ends[:-1]], ends])
    return numpy.asarray(numpy.interp(times, spans.ravel(), totals.ravel()))


def contain(spans: Spans, times: Any) -> NDArray[numpy.bool_]:
    return numpy.asarray(numpy.searchsorted(spans.ravel(), times, side="right") % 2 == 1)
