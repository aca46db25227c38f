"""A rank's recordings, from their start until the notebook has taken them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace

import torch

from nbdist.engine.aside import aside
from nbdist.engine.interrupts import Interrupts
from nbdist.engine.tracing import reduction
from nbdist.engine.tracing.recorder import Recorder
from nbdist.errors import NbdistError
from nbdist.wire.traces import OF_JOB, Ending, RankTrace, TakeTrace

_ONE_PROFILER = "and torch has only one profiler"


class Tracer:
    """Records a call from its start (`--trace`), or joins a job that is held (`%nbdist trace`)."""

    def __init__(self, rank: int, device: torch.device, interrupts: Interrupts) -> None:
        self._rank = rank
        self._device = device
        self._interrupts = interrupts
        self._key = ""
        self._recorder: Recorder | None = None
        self._job_is_held = False
        self._seconds = 0.0  # For how long the held job is to be recorded when it goes on.
        self._recorded: dict[str, Future[reduction.Recorded]] = {}

    @contextlib.contextmanager
    def during(self, key: str) -> Iterator[None]:
        """Around every call. One with no key is not traced."""
        self.stop_if_ended()
        if key:
            self._start(key)
        ending = Ending.FAILED
        try:
            yield
            ending = Ending.FINISHED
        finally:
            if self._recorder is not None and (key or not self._job_is_held):
                self._recorder.end(ending)

    def step(self, taker: int) -> None:
        if self._recorder is not None:
            self._recorder.step(taker)

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Around a hold, which is no part of the job's time."""
        if self._key == OF_JOB and self._recorder:
            self._recorder.end(Ending.FULL)
        self._job_is_held = True
        with self._recorder.set_aside() if self._recorder else contextlib.nullcontext():
            yield
        self._job_is_held = False
        self.stop_if_ended()
        if self._seconds:
            try:
                self._start(OF_JOB, self._seconds)
            except Exception as error:  # The job goes on in any case.
                self._recorded[OF_JOB] = Future()
                self._recorded[OF_JOB].set_exception(error)
            self._seconds = 0.0

    def join_job(self, seconds: float) -> bool:
        """From a look. False if this rank has no job."""
        self._seconds = seconds * self._job_is_held
        return self._job_is_held

    def records_job(self) -> bool:
        """From the side thread. Whether the job's window is still to fill."""
        recorder = self._recorder
        return bool(self._seconds or (self._key == OF_JOB and recorder and recorder.wants_more))

    def _start(self, key: str, seconds: float | None = None) -> None:
        if self._recorder is not None:
            raise NbdistError(f"the job is being traced already, {_ONE_PROFILER}")
        if torch._C._autograd._profiler_enabled():
            raise NbdistError(f"a profiler is running on this rank already, {_ONE_PROFILER}")
        self._key = key
        self._recorder = Recorder(self._device, self._interrupts, self._meet_rival, seconds)
        self._recorded[key] = Future()

    def _meet_rival(self) -> None:
        """Another profiler is about to start. A job that we joined has the right of way."""
        if self._key != OF_JOB:
            raise NbdistError(
                f"the cell starts a profiler while it is traced, {_ONE_PROFILER}. Leave out "
                "--trace, or the cell's own profiler"
            )
        self._stop()

    def stop_if_ended(self) -> None:
        if self._recorder is not None and self._recorder.has_ended:
            self._stop()

    def _stop(self) -> None:
        """It waits for the GPU, so it comes between calls or steps, when any repair is over."""
        recorder, self._recorder = self._recorder, None
        if recorder is not None:
            try:
                self._recorded[self._key].set_result(recorder.stop())
            except Exception as error:
                self._recorded[self._key].set_exception(error)

    def forget(self, key: str | None) -> None:
        if key is not None and key in self._recorded:
            self.stop_if_ended()
            del self._recorded[key]

    def take(self, request: TakeTrace) -> Future[RankTrace | str] | None:
        """From the side thread."""
        if request.key not in self._recorded:
            return None
        return aside(self._reduce, request)

    def _reduce(self, request: TakeTrace) -> RankTrace | str:
        try:
            recorded = self._recorded[request.key].result()
        except NbdistError as error:
            return str(error)
        finally:
            del self._recorded[request.key]
        trace = reduction.reduce(recorded, request.zero)
        if not request.with_events:
            return trace
        start = min(trace.start, recorded.window.start - request.zero)
        events = reduction.chrome_events(recorded.trace, request.zero, self._rank, start, trace.end)
        return replace(trace, events=events)
