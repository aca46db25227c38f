"""Follows `optimizer.step()`, and knows which steps the GPU has yet to reach."""

from __future__ import annotations

import os
import time
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from nbdist.engine.training import state, verdict
from nbdist.engine.training.counters import HostState, watch_schedulers
from nbdist.engine.training.gpu import Gpu
from nbdist.engine.training.verdict import Mode, Position

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Step:
    number: int
    start: Any  # A mark on the GPU.
    before: HostState
    nested: bool  # It is part of the step before it, as `super().step()` is.


def current_mode() -> Mode:
    return verdict.mode(os.environ.get("NBDIST_GUARD_STEPS"))


class Steps:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._queued: deque[Step] = deque()
        self._count = 0
        self._open = False
        self._last_end: Any = None
        self._compiled = self._captured = False
        self._pace = (0, 0.0, 0.0)  # This call's steps, and the times of its first and last.
        self._undoable: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._on_trial: HostState | None = None
        watch_schedulers()
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments | None:
        if torch.compiler.is_compiling():
            self._compiled = True  # The compiled code does this on each run.
            return None
        mode = current_mode()
        if mode is Mode.OFF:
            return None
        if self._gpu.is_capturing():
            self._captured = True
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._begin_update(optimizer, mode)
            return None

        def then_update(*args: Any, **kwargs: Any) -> Any:  # Lightning's has the backward pass.
            loss = closure(*args, **kwargs)
            self._begin_update(optimizer, mode)
            return loss

        if mode is Mode.WAIT:
            self._gpu.wait()
        if "closure" in kwargs:
            return args, {**kwargs, "closure": then_update}
        return (args[0], then_update, *args[2:]), kwargs

    def _begin_update(self, optimizer: Optimizer, mode: Mode) -> None:
        if mode is Mode.WAIT:
            self._gpu.wait()
        elif id(optimizer) not in self._undoable:
            # A first step waits. Its weights may not exist on the GPU yet, and loading its kernels
            # would wait anyway.
            self._gpu.wait()
            self._gpu.prepare()
            self._on_trial = HostState(optimizer)
        else:
            self._drop_reached()
            before = HostState(optimizer)
            self._queued.append(Step(self._count, self._gpu.mark(), before, nested=self._open))
            self._count += 1
            self._open = True
            steps, first, _ = self._pace
            now = time.monotonic()
            self._pace = (steps + 1, first or now, now)

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if self._open:
            self._last_end, self._open = self._gpu.mark(), False
        trial = self._on_trial
        if trial is not None and trial.optimizer is optimizer:
            self._on_trial = None
            # One that updates on the CPU, or not in place, goes on waiting.
            on_gpu = all(map(self._gpu.holds, state.parameters_of(optimizer)))
            if on_gpu and not trial.parameters_moved():
                self._undoable[id(optimizer)] = optimizer

    def _drop_reached(self) -> None:
        while self._queued and self._queued[0].start.query():
            self._queued.popleft()

    @property
    def followed(self) -> bool:
        """Whether there is any step to look for on the GPU."""
        return bool(self._open or self._last_end or self._compiled or self._captured)

    @property
    def quiet_seconds(self) -> float:
        steps, first, last = self._pace
        return verdict.quiet_seconds(steps, last - first)

    def look(self) -> tuple[Position, list[Step]]:
        """From any thread: where the GPU is, and the steps that it has yet to reach."""
        count, steps, last_end = self._count, list(self._queued), self._last_end
        queued = [step for step in steps if not step.start.query()]
        ended = last_end is None or last_end.query()
        position = Position(
            begun=queued[0].number if queued else count,
            queued=len(queued),
            in_a_step=not ended or (self._open and self._gpu.is_busy()),
            unseen=(self._compiled or self._captured) and self._gpu.is_busy(),
        )
        return position, queued

    def forget(self) -> None:
        """The GPU has done everything. A captured step may be replayed in any later call."""
        self._queued.clear()
        self._open = self._compiled = False
        self._last_end = self._on_trial = None
        self._pace = (0, 0.0, 0.0)
