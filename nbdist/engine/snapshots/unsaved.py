"""Notices state outside a `state_dict`: a counter, a plain tensor, a buffer that is not persistent.

It is only told, not restored, since nothing tells it from a setting or a cache.
"""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy
import torch
import xxhash

from nbdist.engine.snapshots.packing import Table, is_storable, local
from nbdist.wire import objects, scopes

Marks = dict[str, float | bytes]  # By attribute: its number, or a digest of its tensors.

_SCRATCH = b""  # It holds a result of the last forward pass.
_NUMBERS = (bool, int, float)
_CONTAINERS = (dict, list, tuple, deque)
_MODULE_PARTS = frozenset(vars(torch.nn.Module()))
_HEAD = 1 << 16  # So many elements of a tensor are compared.
_DEPTH = 3
_SHOWN = 4
_STAYS = (
    "in `{name}`, {changes} has changed and stays as it is, since its state_dict leaves that out. "
    "If training depends on it, {way}"
)


def marks(owner: Any) -> Marks:
    found: Marks = {}
    for name, value in _attributes(owner):
        if isinstance(value, _NUMBERS):
            found[name] = value
        elif isinstance(value, (torch.Tensor, numpy.ndarray, *_CONTAINERS)):
            with contextlib.suppress(Exception):  # A note must not cost the snapshot.
                if arrays := list(_arrays(value, _DEPTH)):
                    found[name] = _digest(arrays)
    return found


def note(name: str, owner: Any, then: Marks) -> str:
    """Empty if nothing has changed."""
    now, changes = marks(owner), []
    for key in {**then, **now}:
        old, new = then.get(key), now.get(key)
        if repr(old) != repr(new) and _SCRATCH not in (old, new):  # NaN is no change from NaN.
            changes.append(f"`{key}`" + (f" (it was {old})" if isinstance(old, _NUMBERS) else ""))
    more = f" and {len(changes) - _SHOWN} more" * (len(changes) > _SHOWN)
    is_model = isinstance(owner, torch.nn.Module)
    way = "make it a persistent buffer" if is_model else "add it to the state_dict"
    words = {"name": name, "changes": ", ".join(changes[:_SHOWN]) + more, "way": way}
    return _STAYS.format(**words) if changes else ""


def _attributes(owner: Any) -> Iterator[tuple[str, Any]]:
    """A library's private ones are its own business."""
    is_model = isinstance(owner, torch.nn.Module)
    for path, part in owner.named_modules() if is_model else [("", owner)]:
        own, prefix = objects.attributes(part), path and f"{path}."
        kind: type = type(part)
        is_users = _is_users(kind)
        for key in sorted(own.keys() - _MODULE_PARTS):
            if is_users or not key.startswith("_"):
                yield prefix + key, own[key]
        for key in own.get("_non_persistent_buffers_set", ()):
            yield prefix + key, part._buffers.get(key)


@functools.lru_cache
def _is_users(kind: type) -> bool:
    return any(map(scopes.is_users_class, kind.__mro__))  # FSDP2 puts a class of its own on top.


def _arrays(value: Any, depth: int) -> Iterator[Any]:
    """Of a container, those at its ends. Weights have an owner that restores them."""
    if isinstance(value, _CONTAINERS) and value and depth:
        items = list(value.values()) if isinstance(value, dict) else value
        for item in (items[0], items[-1])[: len(items)]:
            yield from _arrays(item, depth - 1)
    elif type(value) is numpy.ndarray:
        yield from [value] * (not value.dtype.hasobject)
    elif is_storable(value) and not (value.requires_grad and value.is_leaf):
        yield value


def _digest(arrays: list[Any]) -> bytes:
    tensors = [local(array) for array in arrays if torch.is_tensor(array)]
    if any(tensor.requires_grad for tensor in tensors):
        return _SCRATCH
    table = Table()
    heads = [table.add(tensor.flatten()[:_HEAD]) for tensor in tensors]
    plain = [array.flat[:_HEAD].tobytes() for array in arrays if not torch.is_tensor(array)]
    return xxhash.xxh3_64_digest(b"".join([table.digest(heads, {}), *plain]))
