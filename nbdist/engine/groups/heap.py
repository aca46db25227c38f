"""Finds users' objects wherever they are kept, and points them at rebuilt process groups."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections import Counter
from gc import get_referents
from itertools import compress, filterfalse
from types import CellType, FrameType
from typing import Any


def instances(*kinds: type) -> list[Any]:
    everything = gc.get_objects()
    wanted = {kind for kind in set(map(type, everything)) if issubclass(kind, kinds)}
    return _of_types(everything, wanted)


def _of_types(values: list[Any], kinds: set[type]) -> list[Any]:
    # A million objects pass through here, so no Python code runs for each.
    return list(compress(values, map(kinds.__contains__, map(type, values))))


def repoint(old: list[Any], successors: list[Any]) -> None:
    """Make every dict, list, tuple, attribute and closure that holds an old object hold the new."""
    untracked = None
    while old:
        new = dict(zip(map(id, old), successors, strict=True))
        holders = _holders(old, gc.get_referrers(*old))
        if _has_other_holders(old, holders):
            untracked = _untracked_containers() if untracked is None else untracked
            holders += _holders(old, untracked)
        # A tuple cannot change, so it is itself replaced in the next round.
        old = [holder for holder in holders if isinstance(holder, tuple)]
        successors = [_with(items, new) for items in old]
        for holder in holders:
            if holder is not untracked:
                _swap(holder, new)
        holder = holders = []


def _holders(old: list[Any], suspects: list[Any]) -> list[Any]:
    ids = set(map(id, old))
    return [s for s in suspects if s is not old and not ids.isdisjoint(map(id, get_referents(s)))]


def _has_other_holders(old: list[Any], holders: list[Any]) -> bool:
    """Going by reference counts, which spares most repairs the slow search."""
    seen = Counter(map(id, get_referents(old, *holders)))
    control = [object()]
    (usual,) = (sys.getrefcount(item) - 1 for item in control)
    return any(sys.getrefcount(item) - seen[id(item)] != usual for item in old)


def _untracked_containers() -> list[Any]:
    """gc.get_referrers misses dicts and tuples that hold only untracked objects, as groups are."""
    found: dict[int, Any] = {}
    level = gc.get_objects()
    while level:
        level = list(filterfalse(gc.is_tracked, _of_types(get_referents(*level), {dict, tuple})))
        level = list(dict(zip(map(id, level), level, strict=True)).values())
        found.update(zip(map(id, level), level, strict=True))
    return list(found.values())


def _with(items: tuple[Any, ...], new: dict[int, Any]) -> tuple[Any, ...]:
    return tuple.__new__(type(items), [new.get(id(item), item) for item in items])


def _swap(holder: Any, new: dict[int, Any]) -> None:
    if isinstance(holder, dict):
        for key, value in list(dict.items(holder)):
            if id(key) in new:
                holder[new[id(key)]] = new.get(id(value), holder.pop(key))
            elif id(value) in new:
                holder[key] = new[id(value)]
    elif isinstance(holder, list):
        holder[:] = [new.get(id(item), item) for item in holder]
    elif isinstance(holder, CellType):
        holder.cell_contents = new[id(holder.cell_contents)]
    elif not isinstance(holder, (tuple, FrameType)):
        slots = [name for cls in type(holder).__mro__ for name in vars(cls).get("__slots__", ())]
        for name in (*getattr(holder, "__dict__", ()), *slots, "__defaults__"):
            with contextlib.suppress(AttributeError, TypeError):
                if id(value := object.__getattribute__(holder, name)) in new:
                    object.__setattr__(holder, name, new[id(value)])
