"""Runs torch.profiler on the main thread, as `schedule` directs.

The profiler is started once, and stopped only between calls or steps. Stopping it takes seconds,
and frees memory that a collective in flight would still write to. Meanwhile it is switched.
"""

from __future__ import annotations

import _thread
import contextlib
import functools
import json
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from nbdist.engine import stack
from nbdist.engine.interrupts import Interrupts
from nbdist.engine.tracing.reduction import Recorded, Sample
from nbdist.engine.tracing.schedule import Schedule, Window
from nbdist.errors import NbdistError
from nbdist.wire.traces import Ending

_SAMPLE_SECONDS = 0.005
_TICK_SECONDS = 0.05
_DRAIN_SECONDS = 0.5
_TICK = signal.SIGURG  # Ignored by default, and never really sent.
_LOADER = os.path.join("torch", "utils", "data", "")
_COMPILER = os.path.join("torch", "_dynamo", "convert_frame.py")


class Recorder:
    def __init__(
        self,
        device: torch.device,
        interrupts: Interrupts,
        meet_rival: Callable[[], None],
        seconds: float | None = None,
    ) -> None:
        """`meet_rival` must raise, or stop this recorder, before another profiler starts."""
        if not hasattr(torch.profiler.profile, "toggle_collection_dynamic"):
            raise NbdistError(f"tracing needs torch 2.5 or newer, not {torch.__version__}")
        self._device = device
        self._interrupts = interrupts
        self._activities = [ProfilerActivity.CPU]
        self._activities += [ProfilerActivity.CUDA] if device.type == "cuda" else []
        self._on = True
        self._deciding = False
        self._draining: threading.Thread | None = None
        self._samples: list[Sample] = []
        self._window: Window | None = None
        self._ended = threading.Event()
        tick = torch.compiler.disable(self._tick)  # It may land between two compiled graphs.
        self._profiler = torch.profiler.profile(activities=self._activities)
        with _silenced():
            self._profiler.start()
        self._schedule = Schedule(time.time(), time.thread_time(), self._switch, seconds)
        self._undo = contextlib.ExitStack()
        _spare_children()
        self._undo.enter_context(_before_any_profiler(meet_rival))
        self._undo.callback(signal.signal, _TICK, signal.signal(_TICK, tick) or signal.SIG_DFL)
        sampler = threading.Thread(target=self._sample, name="nbdist-trace", daemon=True)
        sampler.start()
        self._undo.callback(sampler.join)
        self._undo.callback(self._ended.set)

    @property
    def has_ended(self) -> bool:
        return self._window is not None

    @property
    def wants_more(self) -> bool:
        return not self.has_ended and not self._schedule.is_complete

    def step(self, taker: int) -> None:
        self._decide(functools.partial(self._schedule.step, taker=taker))

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        self._decide(self._schedule.hold)
        self._deciding = True
        try:
            yield
        finally:
            self._deciding = False

    def end(self, ending: Ending) -> None:
        """This never waits for the GPU, which may be stuck until the pool is repaired."""
        if self._window is None:
            self._window = self._schedule.result(time.time(), ending)
            self._undo.close()

    def stop(self) -> Recorded:
        self.end(Ending.FULL)
        assert self._window is not None
        with _silenced(), tempfile.TemporaryDirectory() as folder:
            self._profiler.stop()
            self._profiler.export_chrome_trace(path := os.path.join(folder, "trace.json"))
            with open(path, encoding="utf-8", errors="replace") as file:
                trace = json.load(file, strict=False)
        return Recorded(trace, self._window, self._schedule.began, self._samples, _recompiles())

    def _tick(self, _: int, frame: FrameType | None) -> None:
        if any(f.f_code.co_filename.endswith(_COMPILER) for f in stack.main_thread_frames()):
            self._schedule.excuse(time.thread_time())
        else:
            self._decide(self._schedule.tick)

    def _decide(self, decide: Any) -> None:
        if not self._deciding and self._window is None:  # A tick can land inside a step's hook.
            with self._interrupts.deferred():
                self._deciding = True
                try:
                    decide(time.time(), time.thread_time())
                finally:
                    self._deciding = False

    def _switch(self, on: bool) -> bool:
        # The end of a backward pass would put back the profiler's state from its start.
        if on != self._on and torch._C._current_graph_task_id() == -1 and self._gpu_drains():
            with _silenced():
                self._profiler.toggle_collection_dynamic(on, self._activities)
            self._on = on
        return on == self._on

    def _gpu_drains(self) -> bool:
        """A switch waits for the GPU, where a receive may wait for what this thread does next."""
        if self._device.type != "cuda":
            return True
        if torch.cuda.is_current_stream_capturing() or (
            self._draining and self._draining.is_alive()
        ):
            return False
        self._draining = threading.Thread(target=self._synchronize, daemon=True)
        self._draining.start()
        self._draining.join(_DRAIN_SECONDS)
        return not self._draining.is_alive()

    def _synchronize(self) -> None:
        with contextlib.suppress(RuntimeError):  # A ruined context, which the cell reports.
            torch.cuda.set_device(self._device)
            torch.cuda.synchronize()

    def _sample(self) -> None:
        """The profiler's own stacks would slow Python several times over."""
        next_tick = 0.0
        while not self._ended.wait(_SAMPLE_SECONDS if self._on else _TICK_SECONDS):
            now = time.time()
            if self._on:
                self._samples.append((now, _users_lines()))
            elif self._schedule.is_complete:
                return
            if now >= next_tick:
                next_tick = now + _TICK_SECONDS
                _thread.interrupt_main(_TICK)


@functools.cache
def _spare_children() -> None:
    """A loader's worker would record for as long as it lives, and nobody would read it."""

    def in_child() -> None:
        if torch._C._autograd._profiler_enabled():
            torch._C._autograd._enable_record_function(False)

    os.register_at_fork(after_in_child=in_child)


def _users_lines() -> tuple[tuple[str, int, str], ...]:
    """A loader is blamed on the line that reads it, and not on its dataset's."""
    lines = []
    for frame in stack.main_thread_frames():
        code = frame.f_code
        if _LOADER in code.co_filename:
            break
        if _is_users(code.co_filename):
            lines.append((code.co_filename, frame.f_lineno or 0, code.co_name))
    return tuple(lines)


_is_users = functools.cache(stack.is_users)


def _recompiles() -> list[tuple[float, str]]:
    """When each recent recompilation ended, and why it was needed."""
    read = getattr(sys.modules.get("torch._dynamo.utils"), "get_compilation_metrics", list)
    found = []
    for metrics in map(vars, read()):
        if metrics.get("recompile_reason") and metrics.get("end_time_us"):
            reason = metrics["recompile_reason"].strip().splitlines()[0].split(": ", 1)[-1]
            reason = reason.partition("  #")[0]
            found.append((metrics["end_time_us"] / 1e6, f"`{metrics['co_name']}`: {reason}"))
    return found


@contextlib.contextmanager
def _before_any_profiler(notice: Callable[[], None]) -> Iterator[None]:
    """A second profiler would end the first one's recording, and crash when that is read."""

    def start(original: Callable[..., None], *args: object, **kwargs: object) -> None:
        notice()
        original(*args, **kwargs)

    names = vars(torch.autograd.profiler)
    originals = {name: names[name] for name in ("_prepare_profiler", "_enable_profiler")}
    names.update({name: functools.partial(start, f) for name, f in originals.items()})
    try:
        yield
    finally:
        names.update(originals)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """The profiler logs each start, stop and switch."""
    sys.stderr.flush()
    with open(os.devnull, "w") as nowhere, open(os.dup(2), "w") as original:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)
