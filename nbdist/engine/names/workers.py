"""Lets spawned and forkserver workers use what cells defined.

multiprocessing pickles a class by name, and a fresh worker's main module has no such name. So while
a worker is being started, such definitions go by value, with the globals that they read.
"""

from __future__ import annotations

import pickle
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

from nbdist.wire import codec
from nbdist.wire.survey import survey


def send_definitions_by_value() -> None:
    ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign]


def _reduce(pickler: pickle.Pickler, value: Any) -> Any:
    defined_here = isinstance(value, (type, FunctionType)) and value.__module__ == "__main__"
    if not defined_here or get_spawning_popen() is None:
        return NotImplemented
    namespace = codec.main_namespace()
    needed: dict[str, Any] = {}
    values = [value]
    while values:
        found = survey(values.pop(), namespace)
        for name in (found.reads | found.named_classes) - needed.keys():
            if name in namespace and name not in ("get_ipython", "open", "exit", "quit"):
                needed[name] = namespace[name]
                values.append(namespace[name])
    encoder = codec.Encoder(namespace)
    encoder.dump((value, needed))
    return codec.unpack_with_globals, ([bytearray(buffer) for buffer in encoder.buffers()],)
