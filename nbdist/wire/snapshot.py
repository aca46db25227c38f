"""A value that is set apart now, and travels later inside another."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any, NoReturn

from nbdist.wire import codec
from nbdist.wire.arrays import out_of_band

IMMUTABLE = frozenset({int, float, bool, complex, type(None)})
_COPIED_BYTES = 4096


def snapshot(value: Any, encode: Callable[[], codec.Encoder], copy_below: float) -> tuple[Any, int]:
    """Something that arrives as `value` is now, and its size.

    From `copy_below` bytes up, its arrays must not change until it is sent.
    """
    try:
        _PlainPickler(stream := io.BytesIO(), 5).dump(value)
        buffers = [memoryview(stream.getvalue())]
        if len(buffers[0]) < _COPIED_BYTES:
            return pickle.loads(buffers[0]), len(buffers[0])
    except pickle.PicklingError:
        buffers = encode().buffers()
    size = sum(map(len, buffers))
    keep = bytearray if size < copy_below else out_of_band
    return _Encoded(list(map(keep, buffers))), size


class _PlainPickler(pickle.Pickler):
    """Takes only built-in data, and is many times quicker to set up than an Encoder."""

    def reducer_override(self, value: Any) -> NoReturn:
        raise pickle.PicklingError


class _Encoded:
    def __init__(self, buffers: list[Any]) -> None:
        self._buffers = buffers

    def __reduce__(self) -> tuple[Any, ...]:
        return codec.unpack, (self._buffers,)
