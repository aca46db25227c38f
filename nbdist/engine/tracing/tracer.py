"""A rank's recordings, from the start of a traced call until the notebook has taken them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import torch

from nbdist.engine.aside import aside
from nbdist.engine.interrupts import Interrupts
from nbdist.engine.tracing import reduction
from nbdist.engine.tracing.recorder import Recorder
from nbdist.wire.traces import Ending, RankTrace, TakeTrace


class Tracer:
    def __init__(
        self,
        rank: int,
        device: torch.device,
        interrupts: Interrupts,
        on_main: Callable[[Callable[[], None]], Any],
    ) -> None:
        self._rank = rank
        self._device = device
        self._interrupts = interrupts
        self._on_main = on_main
        self._ended: tuple[str, Recorder] | None = None
        self._recorded: dict[str, Future[reduction.Recorded]] = {}

    @contextlib.contextmanager
    def during(self, key: str) -> Iterator[None]:
        """Around every call. One with no key is not traced."""
        self.stop()
        if not key:
            yield
            return
        recorder = Recorder(self._device, self._interrupts)
        self._recorded[key] = Future()
        ending = Ending.FAILED
        try:
            yield
            ending = Ending.FINISHED
        finally:
            self._ended = key, recorder
            recorder.end(ending)

    def stop(self) -> None:
        """Between calls, when any repair is over, since it waits for the GPU."""
        if self._ended is not None:
            (key, recorder), self._ended = self._ended, None
            try:
                self._recorded[key].set_result(recorder.stop())
            except Exception as error:
                self._recorded[key].set_exception(error)

    def take(self, request: TakeTrace) -> Future[RankTrace] | None:
        """From the side thread."""
        if request.key not in self._recorded:
            return None
        self._on_main(self.stop)
        return aside(self._reduce, request)

    def _reduce(self, request: TakeTrace) -> RankTrace:
        try:
            recorded = self._recorded[request.key].result()
        finally:
            del self._recorded[request.key]
        trace = reduction.reduce(recorded, request.zero)
        if not request.with_events:
            return trace
        start = min(trace.start, recorded.window.start - request.zero)
        events = reduction.chrome_events(recorded.trace, request.zero, self._rank, start, trace.end)
        return replace(trace, events=events)
