"""Finds shadow weights: a plain copy of a model's tensors, as a moving average or the best so far.

Only the user knows whether a rollback should take one back. But a death must not cost it.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import Any

import torch

from nbdist.engine.snapshots.packing import identity, is_storable, local
from nbdist.engine.snapshots.scope import VALUE, Item, Scope, assignable, kind_of
from nbdist.engine.training import state

_CONTAINERS = (dict, OrderedDict, list, tuple)
_PARTS = 64  # A longer container is data, unless it is itself the copy.


def find(scope: Scope) -> list[Item]:
    models = [state.unwrap(found.value) for found in scope.named.of(state.Kind.MODEL)]
    public = {name: value for name, value in scope.variables.items() if not name.startswith("_")}
    return [
        Item(name, VALUE, value, is_shadow=True)
        for name, value in _with_parts(public)
        if type(value) in _CONTAINERS and any(_shadows(value, m) for m in models)
    ]


def _with_parts(variables: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in variables.items():
        yield name, value
        is_short = type(value) in _CONTAINERS and len(value) <= _PARTS
        if is_short or (kind_of(value) == VALUE and not isinstance(value, _CONTAINERS)):
            yield from assignable(name, value).items()


def _shadows(container: Any, model: torch.nn.Module) -> bool:
    items = container.values() if isinstance(container, dict) else container
    if not is_storable(next(iter(items), None)):
        return False
    own = list(state.tensors_of(model))
    if len(items) > len(own) or not all(is_storable(t) and local(t) is t for t in items):
        return False
    trained = Counter(p.shape for p in state.parameters_of(model) if p.requires_grad)
    is_a_copy = set(map(identity, filter(is_storable, own))).isdisjoint(map(identity, items))
    return is_a_copy and Counter() < trained <= Counter(tensor.shape for tensor in items)
