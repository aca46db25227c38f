"""The weights that a map's items share on a rank, so that a trial that trains them can be told."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable
from types import FunctionType
from typing import Any, TypeGuard

import torch
from torch.nn.parallel import DistributedDataParallel

from nbdist.engine.training.state import Kind, named, parameters_of
from nbdist.wire.definitions import globals_of

_SAMPLE = 16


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

    def marks(self) -> dict[tuple[str, int], str]:
        """For each, by its name and id, something that changes when it is trained."""
        held = [(name, model()) for name, model in self._models]
        marks = {(name, id(model)): _mark(parameters_of(model)) for name, model in held}
        for name in self._tensors:
            if _is_weight(weight := self._namespace.get(name)):
                marks[f"`{name}`", id(weight)] = _mark([weight])
        return marks


def _mark(weights: list[torch.Tensor]) -> str:
    """A write through `.data` counts in no version, so a few of the last numbers are read too."""
    with contextlib.suppress(RuntimeError, ValueError):  # Inference tensors have no version.
        plain = (torch.Tensor, torch.nn.Parameter)  # Reading a shard might communicate.
        last = next((w for w in reversed(weights) if w.requires_grad and type(w) in plain), None)
        sample = []
        if last is not None and last.layout is torch.strided and last.untyped_storage().data_ptr():
            sample = last.detach().flatten()[:_SAMPLE].tolist()
        return f"{sum(weight._version for weight in weights)} {sample}"
    return ""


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
