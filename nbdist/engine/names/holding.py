"""Finds what of the notebook's one of the rank's values holds."""

from __future__ import annotations

from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from nbdist.engine.names.copies import Copies
from nbdist.wire import definitions, scopes
from nbdist.wire.codec import Namespace
from nbdist.wire.objects import ATOMS
from nbdist.wire.offers import Inside
from nbdist.wire.twins import reach

_OBJECTS, _OBJECTS_NEARBY, _OBJECTS_IN_A_HURRY = 30_000, 10_000, 200


def held_by(value: Any, copies: Copies, namespace: Namespace, *, hurry: bool) -> Inside | None:
    """None for a value that is too large to look through."""
    roots = [value, *vars(value).values()] if isinstance(value, ModuleType) else [value]
    inside = reach(roots, _OBJECTS_IN_A_HURRY if hurry else _OBJECTS)
    twins = copies.table.by_id
    unseen = (item for item in inside.skipped if id(item) not in twins or item is value)
    if not all(map(_is_plain, unseen)):
        return None
    numbers = frozenset(number for twin in copies.among(inside) for number in twin.numbers())
    used = used_by(inside.values(), namespace)
    return Inside(numbers, used.reads, used.words, frozenset(_homes(inside.values())))


def code_in(values: list[Any], namespace: Namespace) -> Inside:
    """What the code near the surface of these values uses."""
    inside = [item for value in values for item in reach([value], _OBJECTS_NEARBY).values()]
    used = used_by(inside, namespace)
    return Inside(frozenset(), used.reads, used.words, frozenset(_homes(inside)))


def used_by(values: Iterable[Any], namespace: Namespace) -> definitions.Globals:
    """The global names that the functions among these values use."""
    functions = (v for v in values if type(v) is FunctionType and v.__globals__ is namespace)
    used = {definitions.globals_of(function.__code__) for function in functions}
    empty: frozenset[str] = frozenset()
    return definitions.Globals(*(empty.union(*(one[i] for one in used)) for i in range(3)))


def _is_plain(container: Any) -> bool:
    """A long one is judged by its first items."""
    if type(container) not in (list, tuple, dict):
        return False
    items = container.values() if type(container) is dict else container
    return all(type(item) in ATOMS for item, _ in zip(items, range(_OBJECTS), strict=False))


def _homes(values: Iterable[Any]) -> set[str]:
    """The user's modules and their definitions, whose variables the notebook may set."""
    named = {
        v if issubclass(type(v), (type, FunctionType, ModuleType)) else type(v) for v in values
    }
    homes = {
        one.__name__ if isinstance(one, ModuleType) else f"{one.__module__}:{one.__qualname__}"
        for one in named
    }
    return {home for home in homes if scopes.is_users_module(home.partition(":")[0])}
