"""Finds shadow weights: a plain copy of a model's tensors, as a moving average or the best so far.

Only the user knows whether a rollback should take one back. But a death must not cost it.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy
import torch

from nbdist.engine.snapshots.packing import identity, is_storable, local
from nbdist.engine.snapshots.scope import MOST_PARTS, VALUE, Item, Scope, assignable, kind_of
from nbdist.engine.training import state

_CONTAINERS = (dict, OrderedDict, list, tuple)


def find(scope: Scope) -> list[Item]:
    """A container of such copies is taken whole, since building again may leave it empty."""
    candidates = [own for own in _candidates(scope) if _starts_with_an_array(own[-1])]
    # A loop over `param_groups` leaves one behind, with the weights of an earlier model.
    candidates = [
        own
        for own in candidates
        if own[1] != f"{own[0]}['params']" or "lr" not in scope.variables[own[0]]
    ]
    met = scope.named.of(state.Kind.MODEL) if candidates else ()
    models = [_Shapes(state.unwrap(found.value)) for found in met]
    found: dict[str, Any] = {}
    for variable, name, value in candidates:
        if any(shapes.fit(value) for shapes in models) and not _has_an_optimizer(scope, value):
            whole = scope.variables[variable]
            is_plain = type(whole) in _CONTAINERS and not state.named({variable: whole}).found
            found.update({variable: whole} if is_plain else {name: value})
    return [Item(name, VALUE, value, is_shadow=True) for name, value in found.items()]


def views(scope: Scope, model: Any) -> list[str]:
    """The names of a model's `state_dict()`, which the user may take for a copy."""
    dicts = ((name, v) for _, name, v in _candidates(scope) if type(v) in (dict, OrderedDict))
    firsts = {name: first for name, own in dicts if _is_array(first := next(iter(own.values()), 0))}
    tensors = state.tensors_of(state.unwrap(model)) if firsts else ()
    own = set(map(identity, filter(is_storable, tensors)))
    return [name for name, t in firsts.items() if type(t) is torch.Tensor and identity(t) in own]


def numbers(scope: Scope) -> dict[str, float]:
    """The plain numbers among the variables, and directly in their dicts and objects."""
    return {
        name: value
        for variable, name, value in _candidates(scope)
        if type(value) in (int, float) and type(scope.variables[variable]) not in (list, tuple)
    }


def counters(scope: Scope) -> dict[str, float]:
    """The whole numbers beside an optimizer, as in a scheduler that was written by hand."""
    optimizers = {id(state.unwrap(found.value)) for found in scope.named.of(state.Kind.OPTIMIZER)}
    parts = [own for own in _candidates(scope) if own[0] != own[1]]
    holders = {variable for variable, _, value in parts if id(state.unwrap(value)) in optimizers}
    return {
        name: value for variable, name, value in parts if variable in holders and type(value) is int
    }


def _candidates(scope: Scope) -> Iterator[tuple[str, str, Any]]:
    """Each variable and what is directly in it, with the variable's name and its own."""
    for name, value in scope.variables.items():
        is_short = type(value) in _CONTAINERS and len(value) <= MOST_PARTS
        has_parts = is_short or (kind_of(value) == VALUE and not isinstance(value, _CONTAINERS))
        parts = {name: value, **(assignable(name, value) if has_parts else {})}
        yield from ((name, *part) for part in parts.items() if not name.startswith("_"))


class _Shapes:
    def __init__(self, model: torch.nn.Module) -> None:
        self._own = list(filter(is_storable, state.tensors_of(model)))
        parameters = list(filter(is_storable, state.parameters_of(model)))  # No lazy ones.
        self._trained = Counter(tuple(p.shape) for p in parameters if p.requires_grad)
        self._flat = (sum(p.numel() for p in parameters),)

    def fit(self, value: Any) -> bool:
        if type(value) is torch.Tensor:  # As `parameters_to_vector` gives.
            return value.shape == self._flat and len(self._own) > 1 and _is_array(value)
        if type(value) not in _CONTAINERS or not 0 < len(value) <= len(self._own):
            return False
        items = list(value.values() if isinstance(value, dict) else value)
        if not all(map(_is_array, items)):
            return False
        tensors = set(map(identity, filter(torch.is_tensor, items)))
        shapes = Counter(tuple(item.shape) for item in items)
        return Counter() < self._trained <= shapes and tensors.isdisjoint(map(identity, self._own))


def _has_an_optimizer(scope: Scope, value: Any) -> bool:
    """As master weights do, which are saved with it."""
    items = value.values() if isinstance(value, dict) else value
    return scope.named.trains([value] if torch.is_tensor(value) else items)


def _starts_with_an_array(value: Any) -> bool:
    if type(value) not in _CONTAINERS:
        return type(value) is torch.Tensor and value.dim() == 1
    return _is_array(next(iter(value.values() if isinstance(value, dict) else value), None))


def _is_array(value: Any) -> bool:
    return type(value) is numpy.ndarray or (is_storable(value) and local(value) is value)
