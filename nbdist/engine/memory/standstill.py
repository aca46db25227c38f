"""Keeps the main thread from changing tensors while another thread reads them.

The GIL does not: `p.grad = None` lets go of it while `p.grad` still gives the half-freed tensor.
So the main thread waits in a signal handler, which it reaches at its next line of Python.
"""

from __future__ import annotations

import _thread
import contextlib
import dis
import signal
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType

import torch

from nbdist.engine import stack
from nbdist.engine.adapters.patching import after_import
from nbdist.engine.interrupts import Interrupts
from nbdist.engine.memory.graphs import Trust, runs_backward
from nbdist.engine.training import passes

_SIGNAL = signal.SIGRTMAX - 1  # Never really sent.
_LONG_CALL_SECONDS = 0.05  # By then the main thread is in a call that waits or computes.
_BACKWARD_SECONDS = 0.7
_LONGEST_SECONDS = 15.0  # A finalizer on the reading thread could want a lock that it holds.


@dataclass
class _Request:
    arrived: threading.Event = field(default_factory=threading.Event)
    gate: threading.Lock = field(default_factory=threading.Lock)
    in_backward: bool = False


class Standstill:
    def __init__(self, interrupts: Interrupts) -> None:
        self._interrupts = interrupts
        self._one_reader = threading.Lock()
        self._request: _Request | None = None
        self._trainers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        passes.listeners.append(lambda: self._trainers.add(threading.current_thread()))
        signal.signal(_SIGNAL, self._on_signal)
        # The handler may run between two compiled graphs.
        code = self._on_signal.__code__
        after_import("torch._dynamo", lambda dynamo: dynamo.eval_frame.skip_code(code))

    @contextlib.contextmanager
    def __call__(self) -> Iterator[Trust]:
        """From another thread. Gives what can be read meanwhile."""
        request = _Request()
        with self._one_reader, request.gate:
            self._request = request
            try:
                _thread.interrupt_main(_SIGNAL)  # type: ignore[arg-type]
                yield self._wait(request)
            finally:
                self._request = None

    def _wait(self, request: _Request) -> Trust:
        # Autograd's own threads are daemons, and work only for a pass that another has started.
        others = set(self._trainers) - {threading.main_thread()}
        if any(t.is_alive() and not isinstance(t, threading._DummyThread) for t in others):
            return Trust.TENSORS
        deadline = time.monotonic() + _BACKWARD_SECONDS
        while not request.arrived.wait(_LONG_CALL_SECONDS):
            if not _may_be_freeing(stack.main_thread_frames()):
                return Trust.ALL
            if time.monotonic() > deadline:
                return Trust.OTHER_GRAPHS
        return Trust.OTHER_GRAPHS if request.in_backward else Trust.ALL

    def _on_signal(self, *_: object) -> None:
        if self._request is not None:
            passes.eagerly(self._stand_still, self._request)

    def _stand_still(self, request: _Request) -> None:
        """`stack` knows this function by name."""
        # A GPU's part of a backward pass has a thread of its own, which goes on.
        request.in_backward = (
            torch.cuda.is_initialized() and torch._C._current_graph_task_id() != -1
        )
        with self._interrupts.deferred():
            request.arrived.set()
            request.gate.acquire(timeout=_LONGEST_SECONDS)


def _may_be_freeing(frames: list[FrameType]) -> bool:
    """Whether the native call that these frames are in can free gradients."""
    if not frames:
        return False
    operation = dis.opname[frames[-1].f_code.co_code[frames[-1].f_lasti]]
    return operation in ("STORE_ATTR", "DELETE_ATTR") or any(map(runs_backward, frames))
