"""Finds the points at which a training step is complete and the next has not begun.

The end of `optimizer.step()` is too early, since a scheduler, a scaler or a second optimizer may
follow. What all trainers have is a loop around the backward pass and the step, so a boundary is
where that loop comes round. Only while a hold is wanted are the loop's frames traced to see it.
"""

from __future__ import annotations

import dis
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from nbdist.engine.adapters.patching import around
from nbdist.engine.training import passes
from nbdist.errors import is_plumbing
from nbdist.wire.messages import Pace

_SLACK_SECONDS = 1.0
_MAIN = threading.main_thread()


@dataclass
class _Job:
    stamp: int = 0
    steps: int = 0  # Optimizer steps, scaler updates and pause points.
    last: float = field(default_factory=time.monotonic)
    longest: float = 0.0  # Between recent steps.
    backward: dict[CodeType, int] = field(default_factory=dict)  # Where each frame called it.
    compiles_steps: bool = False


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    """From this frame out to the cell or function that the rank was asked to run."""
    while frame is not None and frame.f_code.co_name != "_as_user_code":
        yield frame
        frame = frame.f_back


@functools.lru_cache
def _jumps(code: CodeType) -> dict[int, int]:
    """Python 3.13 tells of a jump within one line at its start, and others at its target."""
    return {i.offset: i.argval for i in dis.get_instructions(code) if i.opname == "JUMP_BACKWARD"}


class Boundaries:
    """`hold` gets the frame at a boundary, the call's stamp and its count of steps."""

    def __init__(self, hold: Callable[[FrameType, int, int], None]) -> None:
        self.listeners: list[Callable[[int], None]] = []  # They get the id of what took a step.
        self.is_in_a_step = False  # A backward pass has come since the last one.
        self._hold = hold
        self._job = _Job()
        self._counting = False
        self._wanted: tuple[int, int | None] = (0, None)  # The side thread writes it.
        self._compiled_step = False
        register_optimizer_step_post_hook(self._after_step)
        passes.listeners.append(self._before_backward)

        @around(torch.amp.GradScaler, "update")  # It skips the optimizer's step after an overflow.
        def _(update: Any, scaler: Any, *args: Any, **kwargs: Any) -> None:
            update(scaler, *args, **kwargs)
            self._after_step(scaler)

    def begin(self, stamp: int) -> None:
        self._job, self._counting, self._compiled_step = _Job(stamp), True, False

    def end(self) -> None:
        self._counting = False

    def want(self, stamp: int, least: int | None) -> Pace:
        """From the side thread. The call may not have started yet, or may be over."""
        self._wanted, job = (stamp, least), self._job
        steps = job.steps + self._compiled_step
        if job.stamp != stamp or not steps:
            return Pace()
        since = time.monotonic() - job.last
        return Pace(steps, job.longest - since, 3 * job.longest + _SLACK_SECONDS - since)

    def pause_point(self, frame: FrameType) -> None:
        if self._is_the_job():
            self._count(id(frame.f_code))
            self._reach(frame)

    def _is_the_job(self) -> bool:
        return self._counting and threading.current_thread() is _MAIN

    def _least(self) -> int | None:
        stamp, least = self._wanted
        return least if stamp == self._job.stamp else None

    def _count(self, taker: int) -> None:
        job, now = self._job, time.monotonic()
        job.longest = max(now - job.last, job.longest / 2)
        job.steps, job.last = job.steps + 1, now
        for listener in self.listeners:
            listener(taker)

    def _after_step(self, taker: object, *_: Any) -> None:
        self.is_in_a_step = False
        if torch.compiler.is_compiling():
            self._compiled_step = True  # The compiled code does this each time, with no guard.
        else:
            passes.eagerly(self._stepped, taker)

    def _stepped(self, taker: object) -> None:
        if self._is_the_job():
            self._trace_if_wanted()
            self._count(id(taker))

    def _before_backward(self) -> None:
        if self._is_the_job():
            self.is_in_a_step = True
            self._job.backward = {f.f_code: f.f_lasti for f in callers(sys._getframe())}
            self._count_compiled_step()
            if self._job.compiles_steps:
                self._trace_if_wanted()

    def _count_compiled_step(self) -> None:
        if self._compiled_step:
            self._compiled_step, self._job.compiles_steps = False, True
            self._count(0)

    def _trace_if_wanted(self) -> None:
        job = self._job
        if self._least() is None or sys.gettrace() not in (None, getattr):  # A debugger is at work.
            return
        for frame in callers(sys._getframe()):
            code = frame.f_code
            # A loop over several optimizers, with no backward pass in it, is not the training loop.
            if (code in job.backward or not job.backward) and not is_plumbing(code.co_filename):
                start = min(frame.f_lasti, job.backward.get(code, frame.f_lasti))
                frame.f_trace = functools.partial(self._on_line, start, job.steps)
        # New frames are not traced: this gives None for (frame, "call", None), and being written
        # in C it is fast, and no compiler sees it.
        sys.settrace(getattr)

    def _on_line(self, start: int, steps: int, frame: FrameType, event: str, _: object) -> Any:
        if event == "line" and _jumps(frame.f_code).get(frame.f_lasti, frame.f_lasti) <= start:
            sys.call_tracing(passes.eagerly, (self._came_round, frame, steps))
        return frame.f_trace

    def _came_round(self, frame: FrameType, steps_before: int) -> None:
        self._count_compiled_step()
        if self._job.steps > steps_before:
            self._reach(frame)

    def _reach(self, frame: FrameType) -> None:
        job, least = self._job, self._least()
        if sys.gettrace() is getattr:
            sys.settrace(None)
            for caller in callers(frame):
                caller.f_trace = None
        if least is None or job.steps < least:
            return
        self._counting = False
        try:
            self._hold(frame, job.stamp, job.steps)
        finally:
            self._counting, self._compiled_step, job.last = True, False, time.monotonic()
