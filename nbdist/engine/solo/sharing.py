"""The weights that a map's items share on a rank, so that a trial that trains them can be told."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterable
from types import FunctionType
from typing import Any, TypeGuard

import torch
from torch.nn.parallel import DistributedDataParallel

from nbdist.engine.training.state import Kind, named, parameters_of
from nbdist.wire.definitions import globals_of


class SharedWeights:
    """Those that the names reach, and those that the function carries, as a `partial` does."""

    def __init__(self, function: Any, names: Iterable[str], namespace: dict[str, Any]) -> None:
        variables = _reached(names, namespace)
        defaults = [getattr(function, name, None) for name in ("__defaults__", "__kwdefaults__")]
        self._namespace = namespace
        # By name, since `Module.to` may refuse a parameter that has a weak reference.
        self._tensors = [name for name, value in variables.items() if _is_weight(value)]
        self._models = []
        for model in named({**variables, "": [function, *defaults]}, variables).of(Kind.MODEL):
            if not isinstance(model.value, DistributedDataParallel):  # It has a note of its own.
                carried = f"the {type(model.value).__name__} that the function holds"
                name = f"`{model.name}`" if model.variable else carried
                self._models.append((name, weakref.ref(model.value)))

    def versions(self) -> Counter[str]:
        """How often each has been written to. Inference tensors do not count that."""
        found: Counter[str] = Counter()
        held = [(name, parameters_of(model())) for name, model in self._models]
        held += [(f"`{n}`", [w]) for n in self._tensors if _is_weight(w := self._namespace.get(n))]
        for name, weights in held:
            with contextlib.suppress(RuntimeError, ValueError):
                found[name] += sum(weight._version for weight in weights)
        return found


def _is_weight(value: Any) -> TypeGuard[torch.Tensor]:
    return issubclass(type(value), torch.Tensor) and value.requires_grad


def _reached(names: Iterable[str], namespace: dict[str, Any]) -> dict[str, Any]:
    """Also by way of functions that `%%prun` cells defined, which the notebook cannot read."""
    found, waiting = {}, sorted(names)
    for name in waiting:
        if name in namespace and name not in found:
            value = found[name] = namespace[name]
            if type(value) is FunctionType and value.__globals__ is namespace:
                waiting += sorted(globals_of(value.__code__).reads)
    return found
