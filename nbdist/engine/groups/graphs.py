"""CUDA graphs that captured NCCL operations.

NCCL's abort waits until every such graph is destroyed. And a replay runs collectives that torch
does not count.
"""

from __future__ import annotations

import ctypes
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from nbdist.engine.adapters.patching import around
from nbdist.engine.groups import c10d
from nbdist.errors import NbdistError
from nbdist.wire.traffic import Traffic

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_LOST = (
    "captured a collective of process groups that have since been broken, and cannot be replayed. "
    "Capture it again; if torch.compile made it, call torch.compiler.reset()"
)


def spare_captures() -> None:
    """By default, asking CUDA about an event ruins a capture that any other thread is making."""
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED)))


@dataclass
class _Capture:
    collectives: Counter[str]
    replaying: threading.Lock = field(default_factory=threading.Lock)


class Graphs:
    def __init__(self) -> None:
        self.replayed: Counter[str] = Counter()  # Collectives, since the groups were last built.
        self._captures: WeakKeyDictionary[Any, _Capture] = WeakKeyDictionary()
        self._lost: WeakSet[Any] = WeakSet()
        self._untold = False

    def watch(self, traffic: Callable[[], Traffic]) -> None:
        before: WeakKeyDictionary[Any, Traffic] = WeakKeyDictionary()

        @around(torch.cuda.CUDAGraph, "capture_begin")
        def _(begin: Any, graph: Any, *args: Any, **options: Any) -> None:
            before[graph] = traffic()
            begin(graph, *args, **options)
            self._captures.pop(graph, None)
            self._lost.discard(graph)

        @around(torch.cuda.CUDAGraph, "capture_end")
        def _(end: Any, graph: Any) -> None:
            start, now = before.pop(graph, Traffic()), traffic()
            made = Counter(now.collectives) - Counter(start.collectives)
            on_gpu = Counter({name: n for name, n in made.items() if not c10d.is_cpu_lane(name)})
            if on_gpu or (now.sent, now.received) != (start.sent, start.received):
                self._captures[graph] = _Capture(on_gpu)
            end(graph)

        @around(torch.cuda.CUDAGraph, "replay")
        def _(replay: Any, graph: Any) -> None:
            capture = self._captures.get(graph) or _Capture(Counter())
            with capture.replaying:
                if graph in self._lost:
                    raise NbdistError(f"this CUDA graph {_LOST}")
                self.replayed.update(capture.collectives)
                replay(graph)

    def give_up(self) -> list[Callable[[], None]]:
        """No such graph is replayed from now on. Returns calls that destroy them, and may wait."""
        doomed = [
            (g, capture) for g, capture in list(self._captures.items()) if g not in self._lost
        ]
        self._lost.update(graph for graph, _ in doomed)
        self._untold |= bool(doomed)
        return [partial(_destroy, *pair) for pair in doomed]

    def take_notes(self, variables: dict[str, Any]) -> list[str]:
        untold, self._untold = self._untold, False
        lost = set(map(id, self._lost)) if untold else set()
        names = [name for name, value in variables.items() if id(value) in lost]
        unnamed = lost - set(map(id, variables.values()))
        notes = [f"the CUDA graph `{name}` {_LOST}" for name in names]
        return [*notes, f"a CUDA graph that no variable names {_LOST}"] if unnamed else notes


def _destroy(graph: Any, capture: _Capture) -> None:
    with capture.replaying:
        graph.reset()
