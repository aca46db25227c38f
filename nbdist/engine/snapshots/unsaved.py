"""Notices state outside a `state_dict`: a counter, a plain tensor, a buffer that is not persistent.

It is only told, not restored, since nothing tells it from a setting or a cache.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import pickle
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy
import torch
import xxhash

from nbdist.engine.snapshots.generators import generator_state
from nbdist.engine.snapshots.packing import HEAD_ELEMENTS, digest_heads, is_storable, local
from nbdist.values import kinds
from nbdist.wire import objects, scopes
from nbdist.wire.survey import fingerprint

Marks = dict[str, Any]  # By attribute: its number, or a digest of what it holds.

_SCRATCH = b""  # It holds a result of the last forward pass.
_NUMBERS = (bool, int, float, numpy.number)
_CONTAINERS = (dict, list, tuple, deque)
_MODULE_PARTS = frozenset(vars(torch.nn.Module()))
_LEAVES = 32  # So many numbers and tensors of an attribute are compared.
_DEPTH = 3
_SHOWN = 4
_STAYS = (
    "in `{name}`, {changes} has changed and stays as it is, since its state_dict leaves that out. "
    "If training depends on it, {way}"
)


def marks(owner: Any) -> Marks:
    found: Marks = {}
    seen = set()  # Each layer may hold the same config.
    for name, value in _attributes(owner):
        if isinstance(value, _NUMBERS):
            found[name] = value
        elif value is not None and id(value) not in seen:
            seen.add(id(value))
            with contextlib.suppress(Exception):  # A note must not cost the snapshot.
                if leaves := list(itertools.islice(_leaves(value, _DEPTH), _LEAVES)):
                    found[name] = _digest(leaves)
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
        weights = own.get("_parameters", ())
        for key in sorted(own.keys() - _MODULE_PARTS - _restored(kind)):
            is_computed = f"{key}_v" in weights or f"{key}_orig" in weights  # As by weight_norm.
            if (is_users or not key.startswith("_")) and not is_computed:
                yield prefix + key, own[key]
        for key in sorted(part._non_persistent_buffers_set) if is_model else ():
            yield prefix + key, part._buffers.get(key)


@functools.lru_cache
def _is_users(kind: type) -> bool:
    return any(map(scopes.is_users_class, kind.__mro__))  # FSDP2 puts a class of its own on top.


def _restored(kind: type) -> set[str]:
    """An optimizer's settings have notes of their own."""
    is_plain = getattr(kind, "state_dict", None) is torch.optim.Optimizer.state_dict
    return {"param_groups", "defaults", *["state"] * is_plain}


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    """Numbers and arrays, the last first. Weights have an owner that restores them."""
    if isinstance(value, _NUMBERS):
        yield value
    elif isinstance(value, torch.Tensor):
        yield from [value] * (is_storable(value) and not (value.requires_grad and value.is_leaf))
    elif type(value) is numpy.ndarray:
        yield from [value] * (not value.dtype.hasobject)
    elif kinds.is_random_generator(value):
        yield fingerprint(generator_state(value), {})
    elif depth and (isinstance(value, _CONTAINERS) or kinds.is_plain_instance(value)):
        items = value if isinstance(value, _CONTAINERS) else vars(value)
        last = reversed(items.values() if isinstance(items, dict) else items)
        for item in itertools.islice(last, _LEAVES):
            yield from _leaves(item, depth - 1)


def _digest(leaves: list[Any]) -> bytes:
    tensors = [local(leaf) for leaf in leaves if torch.is_tensor(leaf)]
    if any(tensor.requires_grad for tensor in tensors):
        return _SCRATCH
    others = (leaf for leaf in leaves if not torch.is_tensor(leaf))
    plain = [
        own.flat[:HEAD_ELEMENTS].tobytes() if type(own) is numpy.ndarray else own for own in others
    ]
    return xxhash.xxh3_64_digest(pickle.dumps((digest_heads(tensors), plain)))
