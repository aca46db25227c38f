"""Changed copies of frozen dataclasses, for the path that every call takes."""

from __future__ import annotations

from typing import Any, TypeVar

T = TypeVar("T")


def evolve(record: T, /, **changes: Any) -> T:
    """Like `dataclasses.replace`, whose checks of each field would be a tenth of an empty call."""
    new = object.__new__(type(record))
    vars(new).update(vars(record), **changes)
    return new
