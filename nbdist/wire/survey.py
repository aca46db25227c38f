"""One walk over a whole value: its fingerprint, or the names that its code uses.

A fingerprint is the same for a value and for its copy in another process. Pickle's own bytes are
not, since they depend on which strings happen to be one object and on the order of sets.
"""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import CodeType
from typing import Any

import xxhash

from nbdist.values import kinds
from nbdist.wire import definitions
from nbdist.wire.codec import Encoder, Namespace

_NUMBERS = {int, float, bool, type(None)}
_SPELLED = {*_NUMBERS, str, bytes}
_GLANCE_OBJECTS = 32
_BLOCK_BYTES = 16 << 20
_READERS = min(8, os.cpu_count() or 1)


def survey(value: Any, namespace: Namespace) -> Encoder:
    """An encoder that has noted what the value's code reads. Raises what pickling would."""
    encoder = Encoder(namespace)
    encoder.dump(value)
    return encoder


def fingerprint(value: Any, namespace: Namespace) -> bytes | None:
    """None for a value that cannot be pickled."""
    try:
        return Hasher(namespace).digest(value)
    except Exception:
        return None


def _condense(buffer: memoryview) -> bytes:
    """The digests of its blocks. One core cannot read as fast as memory gives."""
    blocks = (buffer[at : at + _BLOCK_BYTES] for at in range(0, len(buffer), _BLOCK_BYTES))
    with ThreadPoolExecutor(_READERS, "nbdist-hash") as readers:
        return b"".join(readers.map(lambda block: xxhash.xxh3_128(block).digest(), blocks))


class Hasher(Encoder):
    """Nothing that it writes is ever loaded, so it may stand anything in for an object."""

    def __init__(self, namespace: Namespace, stand_in: Callable[[Any], Any] | None = None) -> None:
        self.size = 0
        self._hash = xxhash.xxh3_128()
        self._stand_in = stand_in
        self._by_value: dict[type, bool] = {}
        # By id. They hold their objects, so that no id is used again.
        self._sets: dict[int, tuple[int, Any]] = {}
        self._orders: dict[int, tuple[bytes, Any]] = {}
        super().__init__(namespace)

    def digest(self, value: Any) -> bytes:
        self.dump(value)
        for buffer in self.buffers():
            self._hash.update(buffer if len(buffer) <= 2 * _BLOCK_BYTES else _condense(buffer))
            self.size += len(buffer)
        return self._hash.digest()

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind in _NUMBERS:
            return None
        if kind is str:
            self._hash.update(value.encode("utf-8", "surrogatepass"))
            return len(value)
        if kind is tuple:
            return [None, *value]
        if kind is bytes:
            self._hash.update(value)
            return -len(value)
        if self._stand_in and (other := self._stand_in(value)) is not None:
            return other
        if kind is list and len(value) > 256 and set(map(type, value)) <= _NUMBERS:
            return [pickle.dumps(value)]
        if kind is set or kind is frozenset:
            return self._unordered(value)
        if kinds.is_a(value, "numpy", "dtype"):
            return [repr(value)]
        if kind is CodeType:
            return [value.co_code, value.co_consts, value.co_names]
        if issubclass(kind, type):
            if value not in self._by_value:
                self._by_value[value] = self.goes_by_value(value)
            return [definitions.class_token(value)] if self._by_value[value] else None
        return None

    def _unordered(self, items: set[Any] | frozenset[Any]) -> list[Any]:
        if id(items) in self._sets:
            return [..., ..., self._sets[id(items)][0]]
        if type(items) is set:  # As pickle's memo would. Equal frozensets may or may not be one.
            self._sets[id(items)] = len(self._sets), items
        return [..., *sorted(items, key=self._order)]

    def _order(self, item: Any) -> bytes:
        if type(item) in _SPELLED:
            return repr(item).encode()
        if id(item) not in self._orders:
            self._orders[id(item)] = _Glance({}).digest(item), item
        return self._orders[id(item)][0]

    def reducer_override(self, value: Any) -> Any:
        if kinds.is_a(value, "sklearn.utils", "Bunch"):  # A copy drops its attributes.
            return dict, (), None, None, iter(value.items())
        if kinds.is_tokenizer(value):
            # Without its padding and truncation, which transformers sets anew for each call.
            self.size += len(text := value.to_str().partition('"added_tokens"')[2])
            return str, (text,)
        return super().reducer_override(value)


class _Glance(Hasher):
    """Orders a set's members by their nearest parts, since each may lead to all of a graph.

    Members that tie keep the set's own order, so at worst two equal values seem to differ.
    """

    _left = _GLANCE_OBJECTS

    def digest(self, value: Any) -> bytes:
        try:
            return super().digest(value)
        except Exception:  # The whole's own walk may have something to stand in for it.
            return b""

    def persistent_id(self, value: Any) -> Any:
        if type(value) not in _SPELLED:
            self._left -= 1
            if self._left < 0:
                return 0
        return super().persistent_id(value)

    def _unordered(self, items: set[Any] | frozenset[Any]) -> list[Any]:
        return [_spell(frozenset(items))]


def _spell(value: Any) -> str:
    """Of other objects only the type, so it meets no cycle."""
    if type(value) is tuple:
        return f"({','.join(map(_spell, value))})"
    if type(value) is frozenset:
        return f"{{{','.join(sorted(map(_spell, value)))}}}"
    return repr(value) if type(value) in _SPELLED else type(value).__name__
