"""A rank's rows for `%nbdist who`."""

from __future__ import annotations

import contextlib
import reprlib
from types import FunctionType, ModuleType
from typing import Any

from nbdist.engine.names.namespace import Origin, RankNames
from nbdist.engine.training import state
from nbdist.values import kinds
from nbdist.wire.fetching import Variable
from nbdist.wire.objects import ATOMS
from nbdist.wire.outline import comparable_digest


def variables(names: RankNames) -> list[Variable]:
    return [_variable(names, name) for name in names.visible()]


def _variable(names: RankNames, name: str) -> Variable:
    value, copies = names.namespace[name], names.copies
    origin = (names.is_global(name) and names.origins.get(name)) or Origin(own=True)
    twins = copies.of(origin.numbers)
    changed = (origin.own and not origin.fetched) or any(map(copies.differs, twins))
    disputed = name in names.disputes.names or not names.disputes.twins.keys().isdisjoint(twins)
    kind, inner = "class" if isinstance(value, type) else type(value).__name__, state.unwrap(value)
    kind += f"({type(inner).__name__})" * (inner is not value)
    size = device = ""
    with contextlib.suppress(Exception):  # A user's `__len__` may raise, and a lazy tensor does.
        size, device = _size_and_device(inner)
    digest = comparable_digest(value)
    return Variable(name, kind, size, device, origin.stamp, changed, disputed, digest)


def _size_and_device(value: Any) -> tuple[str, str]:
    if type(value) in ATOMS:
        return reprlib.repr(value), ""
    if isinstance(value, (type, FunctionType, ModuleType)):
        return "", ""
    if parameters := state.parameters_of(value):
        devices = sorted({p.device.type for p in parameters})
        return f"{sum(p.numel() for p in parameters):,} parameters", "+".join(devices)
    if kinds.is_tensor(value) or kinds.is_ndarray(value) or kinds.is_cupy_array(value):
        device = "cuda" if kinds.is_cupy_array(value) else "cpu"
        dtype = str(value.dtype).removeprefix("torch.")
        return f"{tuple(value.shape)} {dtype}", value.device.type if kinds.is_tensor(
            value
        ) else device
    if kinds.is_frame(value):
        return str(value.shape), ""
    return f"{len(value):,} item{'s' * (len(value) != 1)}", ""
