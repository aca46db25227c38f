"""Finds users' objects wherever they are kept, and points them at rebuilt process groups."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import inspect
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable
from functools import partial
from gc import get_referents
from itertools import compress, filterfalse
from operator import is_not
from types import (
    CellType,
    FrameType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

from nbdist.engine.frames import with_callers
from nbdist.wire.twins import reach

_IMMUTABLE = (tuple, frozenset, MethodType)
_NEARBY = 20_000  # Objects.


def instances(*kinds: type) -> list[Any]:
    everything = gc.get_objects()
    types = list(map(type, everything))
    wanted = {kind for kind in set(types) if issubclass(kind, kinds)}
    return list(compress(everything, map(wanted.__contains__, types)))


def module_namespaces() -> list[dict[str, Any]]:
    """Never ask gc what a module holds: early Python 3.12 then frees `_asyncio`'s objects twice."""
    modules = (x for x in list(sys.modules.values()) if issubclass(type(x), ModuleType))
    return [object.__getattribute__(x, "__dict__") for x in modules]  # It loads no lazy module.


def _of_types(values: list[Any], kinds: set[type]) -> list[Any]:
    # A million objects pass through here, so no Python code runs for each.
    return list(compress(values, map(kinds.__contains__, map(type, values))))


def repoint(old: list[Any], successors: list[Any], near: Iterable[Any] = ()) -> None:
    """Make whatever holds an old object hold its successor, wherever Python lets us.

    What `near` reaches is searched before the rest, which takes ten times as long.
    """
    while old and _has_other_holders(old, []):
        new = dict(zip(map(id, old), successors, strict=True))
        holders = _holders(old, _referrers(tuple(old)))
        if _has_other_holders(old, holders):
            holders = _distinct(holders + _holders(old, _hidden_nearby(near, holders)))
        if _has_other_holders(old, holders):
            holders = _distinct(holders + _holders(old, _all_hidden()))
        # What cannot change is itself replaced in the next round.
        old = [holder for holder in holders if issubclass(type(holder), _IMMUTABLE)]
        successors = [_rebuilt(holder, partial(_successor, new)) for holder in old]
        for holder in holders:
            with contextlib.suppress(Exception):  # It keeps a dead group, whose use says so.
                _swap(holder, partial(_successor, new))
        holder = holders = []


def _referrers(values: tuple[Any, ...]) -> list[Any]:
    """Python 3.13 counts the call's own arguments among them."""
    return [holder for holder in gc.get_referrers(*values) if holder is not values]


def _successor(new: dict[int, Any], value: Any) -> Any:
    return new.get(id(value), value)


def _holders(old: list[Any], suspects: list[Any]) -> list[Any]:
    ids = set(map(id, old))
    return [s for s in suspects if s is not old and not ids.isdisjoint(map(id, get_referents(s)))]


def _has_other_holders(old: list[Any], holders: list[Any]) -> bool:
    """Going by reference counts, which spares most repairs the slow search."""
    seen = Counter(map(id, get_referents(old, *holders)))
    control = [object()]
    (usual,) = (sys.getrefcount(item) - 1 for item in control)
    return any(sys.getrefcount(item) - seen[id(item)] != usual for item in old)


def _hidden_nearby(near: Iterable[Any], holders: list[Any]) -> list[Any]:
    """A failed call's frame may hold a group, and then its callers' keyword arguments may too."""
    callers = [f for frame in _of_types(holders, {FrameType}) for f in with_callers(frame)]
    return _untracked_below([*holders, *callers, *reach(near, _NEARBY).values()])


def _all_hidden() -> list[Any]:
    """gc.get_referrers also misses the modules that the keeper imported, which are frozen."""
    modules = module_namespaces()
    frozen = _distinct([*modules, *_of_types(get_referents(*modules), {dict, list, set})])
    return frozen + _untracked_below(gc.get_objects() + frozen)


def _untracked_below(level: list[Any]) -> list[Any]:
    """gc does not track a dict or a tuple that holds only untracked objects, as groups are."""
    found: list[Any] = []
    level = list(compress(level, map(partial(is_not, ModuleType), map(type, level))))
    while level:
        inside = _of_types(get_referents(*level), {dict, tuple})
        found += (level := _distinct(list(filterfalse(gc.is_tracked, inside))))
    return _distinct(found)


def _distinct(values: list[Any]) -> list[Any]:
    return list(dict(zip(map(id, values), values, strict=True)).values())


def _rebuilt(holder: Any, successor: Callable[[Any], Any]) -> Any:
    if isinstance(holder, MethodType):
        return MethodType(successor(holder.__func__), successor(holder.__self__))
    base: Any = tuple if isinstance(holder, tuple) else frozenset
    try:
        copy = base.__new__(type(holder), map(successor, base.__iter__(holder)))
    except TypeError:  # A type that only its own library can make.
        return base(map(successor, base.__iter__(holder)))
    getattr(copy, "__dict__", {}).update(getattr(holder, "__dict__", {}))
    return copy


def _swap(holder: Any, successor: Callable[[Any], Any]) -> None:
    _swap_attributes(holder, successor)
    if isinstance(holder, dict):
        _swap_items(holder, successor)
    elif isinstance(holder, list):
        list.__setitem__(holder, slice(None), list(map(successor, list.__iter__(holder))))
    elif isinstance(holder, (set, deque)):
        items = list(map(successor, holder))
        holder.clear()
        holder.update(items) if isinstance(holder, set) else holder.extend(items)
    elif isinstance(holder, CellType):
        holder.cell_contents = successor(holder.cell_contents)
    elif isinstance(holder, FunctionType):
        holder.__defaults__ = successor(holder.__defaults__)
    elif isinstance(holder, partial):
        state = successor(holder.func), successor(holder.args), holder.keywords, vars(holder)
        holder.__setstate__(state)  # type: ignore[attr-defined]
    elif isinstance(holder, GeneratorType) and not holder.gi_running:
        _swap_locals(holder.gi_frame, successor)
    elif isinstance(holder, FrameType) and holder.f_code.co_flags & inspect.CO_GENERATOR:
        _swap_locals(None if holder.f_back else holder, successor)  # Python 3.10's, if suspended.


def _swap_attributes(holder: Any, successor: Callable[[Any], Any]) -> None:
    """Past any `__setattr__`, so that frozen objects follow too."""
    for kind in type(holder).__mro__:
        for slot in _of_types(list(vars(kind).values()), {MemberDescriptorType}):
            with contextlib.suppress(AttributeError):  # It is empty, or read-only.
                if successor(value := slot.__get__(holder)) is not value:
                    slot.__set__(holder, successor(value))
    with contextlib.suppress(AttributeError):
        if type(attributes := object.__getattribute__(holder, "__dict__")) is dict:
            _swap_items(attributes, successor)


def _swap_items(holder: dict[Any, Any], successor: Callable[[Any], Any]) -> None:
    items = list(dict.items(holder))
    if any(successor(key) is not key for key, _ in items):
        items = list(holder.items())
        holder.clear()  # All are put back, to keep their order.
        for key, value in items:
            holder[successor(key)] = successor(value)
        return
    changes = {key: successor(value) for key, value in items if successor(value) is not value}
    # Python caches a class's attributes without owning them, and would use a freed one.
    for owner in _classes_with(holder) if changes else ():
        for name, value in changes.items():
            type.__setattr__(owner, name, value)
    dict.update(holder, changes)


def _classes_with(namespace: dict[Any, Any]) -> list[type]:
    if "__module__" not in namespace:
        return []
    return [owner for owner in gc.get_referrers(namespace) if issubclass(type(owner), type)]


def _swap_locals(frame: FrameType | None, successor: Callable[[Any], Any]) -> None:
    if frame is not None:
        variables = frame.f_locals
        for name, value in list(variables.items()):
            if successor(value) is not value:
                variables[name] = successor(value)
        if sys.version_info < (3, 13):  # Until then, f_locals is a copy.
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
