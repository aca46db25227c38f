"""Takes what `nbdist.log` gets to the keeper, without waiting for the keeper or for the GPU.

Entries go into a pipe that the keeper reads as it does the rank's output: many at a time, before
any later event, and after a death. A number on the GPU is copied out behind the work that makes
it, and its entry waits here until the copy has arrived.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from nbdist.engine import items
from nbdist.wire.messages import Logs

_FAILED_CALL_SECONDS = 0.2  # Its GPU may wait for a collective that will never end.


class Metrics:
    def __init__(self, pipe: int, send: Callable[[Logs], None]) -> None:
        os.set_inheritable(pipe, False)
        self._pipe = pipe
        self._send = send
        self._pid = os.getpid()
        self._waiting: deque[tuple[list[Any], tuple[Any, ...]]] = deque()  # With their events.
        self._lock = threading.RLock()

    def record(self, step: Any, values: dict[str, Any]) -> None:
        """Each number is a float, or a tensor on a GPU."""
        if os.getpid() != self._pid:  # A forked worker.
            return
        place = items.count_entry()
        on_gpu = [x for x in (step, *values.values()) if x is not None and type(x) is not float]
        if not on_gpu and not self._waiting:
            return self._write((step, values, *place))
        entry = (_to_host(step), {name: _to_host(x) for name, x in values.items()}, *place)
        self._waiting.append(([_mark(device) for device in {x.device for x in on_gpu}], entry))
        return self.send_arrived()

    def send_arrived(self) -> None:
        """From any thread."""
        with self._lock, contextlib.suppress(RuntimeError):  # A ruined context.
            while self._waiting and all(event.query() for event in self._waiting[0][0]):
                step, values, *place = self._waiting[0][1]
                numbers = {name: float(value) for name, value in values.items()}
                try:
                    self._write((None if step is None else float(step), numbers, *place))
                finally:
                    self._waiting.popleft()

    def finish(self) -> None:
        """As a call ends, or is held. Unless it failed, it has just waited for the GPU."""
        if not self._waiting:
            return
        deadline = time.monotonic() + _FAILED_CALL_SECONDS
        while self._waiting and time.monotonic() < deadline:
            self.send_arrived()
            time.sleep(0.001 * bool(self._waiting))
        self.drop_waiting()

    def drop_waiting(self) -> None:
        """Before an abort, after which the GPU would compute them from garbage."""
        with self._lock:
            self.send_arrived()
            self._waiting.clear()

    def _write(self, entry: tuple[Any, ...]) -> None:
        data = pickle.dumps(entry, protocol=5)
        if len(data) <= select.PIPE_BUF:  # So no other thread or interrupt can cut it in two.
            os.write(self._pipe, data)
        else:
            self._send(Logs(data))


def _to_host(number: Any) -> Any:
    if number is None or type(number) is float:
        return number
    return number.detach().to("cpu", non_blocking=True)  # torch pins the memory for it.


def _mark(device: torch.device) -> Any:
    return torch.cuda.current_stream(device).record_event()
