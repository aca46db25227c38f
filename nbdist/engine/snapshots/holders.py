"""Keeps a plain value shared: `trainer.state` and `state` are one object again after a rollback.

The value is not restored in place, since that would overwrite a result that was put away since, as
by `results[lr] = history`. Instead, whatever held it at the snapshot gets the restored one too.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Container, Iterator
from types import BuiltinMethodType, MethodType
from typing import Any, NamedTuple

import numpy
import torch

from nbdist.engine.snapshots.bindings import Variables
from nbdist.engine.snapshots.scope import Scope, is_within
from nbdist.engine.training import state
from nbdist.values import kinds
from nbdist.wire import scopes
from nbdist.wire.catalog import list_names, variable_of

# By holder, as `trainer.losses`, the way from the value to what it holds, as `['train']`.
Shared = dict[str, str]

_MUTABLE = (dict, list, set, deque, numpy.ndarray, torch.Tensor)
_METHODS = (MethodType, BuiltinMethodType)
_DEPTH = 4
_STALE = "{holders} still has `{name}` as it was before the rollback. If it should not, set it anew"


class Holder(NamedTuple):
    home: Variables
    name: str
    way: str

    def give(self, value: Any) -> None:
        with contextlib.suppress(Exception):  # A tuple refuses, and is then named as stale.
            exec(f"{self.name} = _value", {"_value": _follow(value, self.way)}, self.home)


def find(scope: Scope, name: str, value: Any) -> Shared:
    ways = _ways(value)
    found = _holding(scope, ways) if ways else ()
    return {holder: way for holder, way in found if not is_within(holder, name)}


def still_holding(scope: Scope, shared: Shared, now: Any) -> list[Holder]:
    """Those that share the value `now` as they did then, and arguments that it was passed as."""
    found = []
    for name, way in shared.items():
        for home in scope.stack.homes:
            with contextlib.suppress(Exception):  # It is gone.
                own, part = eval(name, {"__builtins__": {}}, home), _follow(now, way)
                is_same = own is part or (type(own) in _METHODS and own == part)
                found += [Holder(home, name, way)] * is_same
    ways, arguments = _ways(now), scope.stack.arguments()
    return found + [Holder(h, n, ways[id(h[n])]) for h, n in arguments if id(h[n]) in ways]


def note(scope: Scope, name: str, shared: Shared, old: Any, new: Any) -> str:
    """On those that were left with the old value. In a dict or a list, that is what was meant."""
    found = _holding(scope, {id(old): ""}) if old is not new and _is_mutable(old) else ()
    stale = [own for own, _ in found if own in shared or "[" not in own]
    stale = [own for own in dict.fromkeys(stale) if not variable_of(own).startswith("_")]
    return _STALE.format(holders=list_names(stale), name=name) if stale else ""


def _follow(value: Any, way: str) -> Any:
    return eval(f"value{way}", {"value": value})


def _ways(value: Any) -> dict[int, str]:
    """By id, the mutable objects in a value."""
    found = reversed(list(_references([{"": value}], ())))
    return {id(part): way for way, part in found if _is_mutable(part)}


def _holding(scope: Scope, ways: dict[int, str]) -> Iterator[tuple[str, str]]:
    homes = [{n: v for n, v in home.items() if n not in scope.hidden} for home in scope.stack.homes]
    for name, part in _references(homes, ways):
        if id(part) in ways:
            yield name, ways[id(part)]
        elif type(part) in _METHODS and id(part.__self__) in ways:
            yield name, f"{ways[id(part.__self__)]}.{part.__name__}"


def _references(homes: list[Variables], ends: Container[int]) -> Iterator[tuple[str, Any]]:
    """Each object's parts come once, under a global name if it has one."""
    seen = set()
    for home in homes:
        queue = deque((name, value, _DEPTH) for name, value in home.items())
        while queue:
            name, value, depth = queue.popleft()
            yield name, value
            owner = value.__self__ if type(value) in _METHODS else value
            if depth and id(value) not in seen and id(owner) not in ends:
                seen.add(id(value))
                queue += [(name + step, part, depth - 1) for step, part in state.parts_of(value)]


def _is_mutable(value: Any) -> bool:
    kind = type(value)
    return (
        issubclass(kind, _MUTABLE) or kinds.is_plain_instance(value) or scopes.is_users_class(kind)
    )
