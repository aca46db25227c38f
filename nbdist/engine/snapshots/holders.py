"""Keeps a plain value shared: `trainer.state` and `state` are one object again after a rollback.

The value is not restored in place, since that would overwrite a result, as in `results[lr] =
history`. Instead, code that used it at the snapshot gets the restored one. Data keeps the old one.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Collection, Container, Iterator
from enum import Enum
from types import BuiltinMethodType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy
import torch

from nbdist.engine.snapshots.bindings import Variables
from nbdist.engine.snapshots.scope import Scope, is_within
from nbdist.engine.training import state
from nbdist.wire import scopes
from nbdist.wire.catalog import list_names, variable_of

_MUTABLE = (dict, list, set, deque, numpy.ndarray, torch.Tensor)
_NEVER_COPIED = (type, ModuleType, FunctionType, Enum)
_METHODS = (MethodType, BuiltinMethodType)
_PROTOCOLS = ("__getitem__", "__iter__", "__next__")  # As of a dataset or a sampler.
_DEPTH = 6
_STALE = "{holders} did not go back with `{name}`. If it should, name all of them in the snapshot"


class Share(NamedTuple):
    name: str  # As `trainer.losses`.
    way: str  # From the value to what is held, as `['train']`.
    is_code: bool  # A function's, or that of an object with methods.


class Holders:
    """What shares a value now, as it did at the snapshot or because it was passed on."""

    def __init__(
        self, scope: Scope, shares: Collection[Share], value: Any, restored: Collection[str]
    ) -> None:
        self._scope, self._old = scope, value
        homes, ways = scope.stack.homes, _ways(value)
        self._shares = [(h, own) for own in shares for h in homes if _holds(h, own, value)]
        self._following = [
            (home, own)
            for home, own in self._shares
            if own.is_code or any(is_within(own.name, name) for name in restored)
        ]
        for home, name in scope.stack.arguments():
            attributes = state.parts_of(home[name]) if _has_methods(home[name]) else ()
            self._following += [
                (home, Share(name + step, ways[id(part)], is_code=True))
                for step, part in (("", home[name]), *attributes)
                if id(part) in ways
            ]

    def give(self, value: Any) -> None:
        for home, own in self._following:
            with contextlib.suppress(Exception):  # A tuple refuses, and is then named as stale.
                exec(f"{own.name} = _value", {"_value": _follow(value, own.way)}, home)

    def note(self, name: str, value: Any) -> str:
        """On those that did not get `value`. A dict or list that took the old one means to."""
        stale = [own.name for home, own in self._shares if not _holds(home, own, value)]
        if self._old is not value and _is_mutable(self._old):
            later = [own.name for own in _shares(self._scope, {id(self._old): ""})]
            stale += [own for own in later + _views(self._scope, self._old) if "[" not in own]
        stale = [own for own in dict.fromkeys(stale) if not variable_of(own).startswith("_")]
        return _STALE.format(holders=list_names(stale), name=name) if stale else ""


def find(scope: Scope, name: str, value: Any) -> tuple[Share, ...]:
    found = _shares(scope, ways) if (ways := _ways(value)) else ()
    return tuple(own for own in found if not is_within(own.name, name))


def _holds(home: Variables, share: Share, value: Any) -> bool:
    with contextlib.suppress(Exception):  # It is gone.
        own, part = eval(share.name, {"__builtins__": {}}, home), _follow(value, share.way)
        return own is part or (type(own) in _METHODS and own == part)
    return False


def _follow(value: Any, way: str) -> Any:
    return eval(f"value{way}", {"value": value})


def _ways(value: Any) -> dict[int, str]:
    """By id, the mutable objects in a value."""
    found = reversed(list(_references([{"": value}], ())))
    return {id(part): way for way, part, _ in found if _is_mutable(part)}


def _shares(scope: Scope, ways: dict[int, str]) -> Iterator[Share]:
    homes = _homes(scope)
    for name, part, owner in _references(homes, ways):
        if id(part) in ways:
            is_local = any(owner is home for home in homes[1:])
            yield Share(name, ways[id(part)], is_local or _has_methods(owner))
        elif type(part) in _METHODS and id(part.__self__) in ways:
            yield Share(name, f"{ways[id(part.__self__)]}.{part.__name__}", is_code=True)


def _views(scope: Scope, value: Any) -> list[str]:
    """The arrays that share its memory, as a row does with its table."""
    if (base := _whole(value)) is None:
        return []
    return [name for name, part, _ in _references(_homes(scope), ()) if _whole(part) is base]


def _whole(value: Any) -> Any:
    if type(value) not in (torch.Tensor, numpy.ndarray):
        return None
    base = value._base if type(value) is torch.Tensor else value.base
    return value if base is None else base


def _homes(scope: Scope) -> list[Variables]:
    return [{n: v for n, v in home.items() if n not in scope.hidden} for home in scope.stack.homes]


def _references(homes: list[Variables], ends: Container[int]) -> Iterator[tuple[str, Any, Any]]:
    """Each with its owner. An object's parts come once, under a global name if it has one."""
    seen = set()
    for home in homes:
        queue = deque((name, value, home, _DEPTH) for name, value in home.items())
        while queue:
            name, value, owner, depth = queue.popleft()
            yield name, value, owner
            bound = value.__self__ if type(value) in _METHODS else value
            if depth and id(value) not in seen and id(bound) not in ends:
                seen.add(id(value))
                for step, part in _parts(value):
                    is_layer = issubclass(type(part), torch.nn.Module)
                    queue.append((name + step, part, value, depth - (not is_layer)))


def _parts(value: Any) -> list[tuple[str, Any]]:
    parts, kind = state.parts_of(value), type(value)
    if issubclass(kind, torch.nn.Module) and "_modules" in vars(value):  # It may be half built.
        parts += [(f"._modules[{k!r}]", v) for k, v in value._modules.items()]
        parts += [(f"._forward_hooks[{k}]", v) for k, v in value._forward_hooks.items()]
        parts += [(f"._forward_pre_hooks[{k}]", v) for k, v in value._forward_pre_hooks.items()]
        parts += [(f"._backward_hooks[{k}]", v) for k, v in value._backward_hooks.items()]
    elif kind is FunctionType:
        parts += [(f".__defaults__[{i}]", v) for i, v in enumerate(value.__defaults__ or ())]
    elif kind is GeneratorType and value.gi_frame and not value.gi_running:
        parts += [(f".gi_frame.f_locals[{k!r}]", v) for k, v in value.gi_frame.f_locals.items()]
    return parts


def _has_methods(value: Any) -> bool:
    """Unlike a dict, or a dataclass that is only a record."""
    members = (item for kind in type(value).__mro__ for item in vars(kind).items())
    methods = (name for name, member in members if type(member) is FunctionType)
    acts = any(name[0] != "_" or name in _PROTOCOLS for name in methods)
    return callable(value) or (acts and not issubclass(type(value), (dict, list, tuple)))


def _is_mutable(value: Any) -> bool:
    kind = type(value)
    has_attributes = kind.__dictoffset__ != 0 or scopes.is_users_class(kind)
    return issubclass(kind, _MUTABLE) or (has_attributes and not issubclass(kind, _NEVER_COPIED))
