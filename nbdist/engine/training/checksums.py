"""Checksums of the training state that should be equal on all ranks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import xxhash
from torch.utils._pytree import tree_leaves

from nbdist.engine.training import state
from nbdist.engine.training.state import Found, Kind, Layout, Named
from nbdist.wire.messages import Checksums

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def of_variables(variables: dict[str, Any]) -> tuple[list[str], dict[str, Checksums]]:
    """By model, with its optimizers, their schedulers and the scalers. Or else a note."""
    named, notes, found = state.named(variables), [], {}
    for model in named.of(Kind.MODEL):
        try:
            if (layout := named.layout(model.value)) is not Layout.OWN or _shared(named, model):
                sums = {part.name: _checksum(named, part) for part in _parts(named, model)}
                found[model.name] = Checksums(sums, sharded=layout is Layout.SHARDED)
        except Exception as error:
            notes.append(f"the replicas of `{model.name}` could not be compared ({error!r})")
    return notes, found


def _shared(named: Named, found: Found) -> list[torch.Tensor]:
    own = state.parameters_of(state.unwrap(found.value))
    return [parameter for parameter in own if named.layout(parameter) is Layout.REPLICATED]


def _parts(named: Named, model: Found) -> list[Found]:
    weights = set(map(id, state.parameters_of(model.value)))

    def trains_it(optimizer: Any) -> bool:
        return not weights.isdisjoint(map(id, state.parameters_of(state.unwrap(optimizer))))

    optimizers = [found for found in named.of(Kind.OPTIMIZER) if trains_it(found.value)]
    schedulers = [s for s in named.of(Kind.SCHEDULER) if trains_it(state.unwrap(s.value).optimizer)]
    return [model, *optimizers, *schedulers, *(named.of(Kind.SCALER) if optimizers else ())]


def _checksum(named: Named, found: Found) -> bytes:
    value = state.unwrap(found.value)
    if found.kind is Kind.MODEL:
        return _digest(_shared(named, found))
    if found.kind is Kind.SCHEDULER:
        return _digest([getattr(value, "last_epoch", None)])
    if found.kind is Kind.SCALER:
        return _digest(value.state_dict().values())
    held = [value.state.get(parameter) or None for parameter in _shared(named, found)]
    steps = [float(entry.get("step", 0)) for entry in value.state.values() if type(entry) is dict]
    # Of a shard, only how far it has come can be compared.
    progress = [min(steps, default=0), max(steps, default=0)]
    return _digest([*tree_leaves(held), *progress, *(g.get("lr") for g in value.param_groups)])


def _digest(values: Iterable[Any]) -> bytes:
    return xxhash.xxh3_64_digest(repr(list(map(_number, values))).encode())


def _number(value: Any) -> object:
    """A sum of a tensor's bits, taken on its device: exact, and nothing large is copied."""
    if not isinstance(value, torch.Tensor):
        return value if isinstance(value, (int, float)) else None
    plain = value.detach()
    if type(plain) is not torch.Tensor or plain.is_sparse or plain.element_size() not in _INTEGERS:
        return None
    bits = plain.view(_INTEGERS[plain.element_size()])
    return int(bits.sum(dtype=bits.dtype))
