"""Lengths of time as people write them. Every flag and keyword that takes one reads it here."""

from __future__ import annotations

import contextlib
import math
import re
from datetime import timedelta

from nbdist.errors import SpecError

UNITS = {
    spelling: length
    for spellings, length in (
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
    )
    for spelling in spellings.split()
}
_TERM = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*([a-z]+)\s*")


def to_seconds(duration: float | str | timedelta) -> float:
    """From a number of seconds, a timedelta, or text such as 30s, 5m or 1h30m."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        if 0 < (seconds := _read(duration)) < math.inf:
            return seconds
    raise SpecError(
        f"{duration!r} is not a positive length of time. Give seconds, or a form such as 30s, 5m "
        "or 1h30m"
    )


def in_words(seconds: float) -> str:
    """Such as 45s, 5m 3s or 1h 30m, which `to_seconds` reads back."""
    if 0 < seconds < 1:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = ((hours, "h"), (minutes, "m"), (0 if hours else rest, "s"))
    return " ".join(f"{count}{unit}" for count, unit in parts if count) or "0s"


def _read(duration: float | str | timedelta) -> float:
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    if isinstance(duration, str) and not _TERM.sub("", duration.lower()):
        return sum(float(count) * UNITS[unit] for count, unit in _TERM.findall(duration.lower()))
    return float(duration)
