"""Chooses what part of a cell to record, without knowing how long the cell will run.

Windows are bounded by the main thread's CPU time, since that is what makes events. A loop is
recorded from the end of its first step. Until steps come, short windows are taken at growing ages,
and the last one counts.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from nbdist.wire.traces import Ending

WARM_UP = 3  # Steps that are left out. DDP, cuDNN and torch.compile settle in them.
_FEWEST, _MOST = 3, 30  # Steps in a window, after those.
_CPU_SECONDS = 1.0  # A window takes no more steps after this.
_MOST_CPU_SECONDS = 4.0  # Small operators make a million events by then, which take gigabytes.
_MOST_OF_A_JOB = 100  # Steps.
_TRIES = 3  # Windows of steps, if the first ones stay short.
_AGES = (0.0, 4.0, 30.0)  # Of the windows with no steps.
_STEPLESS_CPU_SECONDS = 0.5
_STEPLESS_SECONDS = 10.0
_TAKEN_OVER = 10  # Another optimizer that steps so often by itself is the one that trains.


@dataclass
class Window:
    start: float
    cpu_start: float
    end: float = math.inf
    ending: Ending = Ending.FULL
    steps: list[float] = field(default_factory=list)  # Their boundaries, `start` included.
    first_step: int = 1

    @property
    def is_open(self) -> bool:
        return self.end == math.inf


class Schedule:
    """`switch` turns the recording on or off, and says whether it could. It starts out on.

    With `seconds`, the loop is warm already, and is recorded for that long.
    """

    def __init__(
        self, now: float, cpu: float, switch: Callable[[bool], bool], seconds: float | None = None
    ) -> None:
        self.began = now
        self._switch = switch
        self._seconds = seconds
        self._stepless = [Window(now, cpu)]
        self._stepped: list[Window] = []
        self._is_settled = False
        self._too_long: Window | None = None  # A window that reached the limit on its CPU time.
        self._count = 0
        self._taker: int | None = None  # What takes the steps that are counted.
        self._others: Counter[int] = Counter()  # Steps since its last.
        self._last_step_cpu = cpu
        self._pace = 0.0  # The CPU time of the longest step.

    @property
    def is_complete(self) -> bool:
        """Whether no better window can come."""
        return self._is_settled or sum(not window.is_open for window in self._stepped) == _TRIES

    def step(self, now: float, cpu: float, taker: int = 0) -> None:
        """A step has ended. One loop may have several optimizers, a scaler and a pause point."""
        self._others[taker] += 1
        if self._taker not in (None, taker) and self._others[taker] < _TAKEN_OVER:
            return
        if taker != self._taker:
            self._taker, self._count = taker, self._others[taker] - 1
            self._close_steps(now)
        self._others.clear()
        self._count += 1
        self._pace, self._last_step_cpu = max(self._pace, cpu - self._last_step_cpu), cpu
        if window := self._open_steps():
            window.steps.append(now)
            self._stepless[-1].end = min(self._stepless[-1].end, now)
            if self._is_full(window, cpu):
                window.end, self._is_settled = now, True
                self._switch(False)
        elif not self.is_complete and self._switch(True):
            self._stepped.append(Window(now, cpu, steps=[now], first_step=self._count + 1))

    def _is_full(self, window: Window, cpu: float) -> bool:
        count = len(window.steps) - 1
        if self._seconds is not None:
            is_time = window.steps[-1] - window.start >= self._seconds
            return count >= _MOST_OF_A_JOB or (count >= _FEWEST and is_time)
        count -= WARM_UP - 1
        return count >= _MOST or (count >= _FEWEST and cpu - window.cpu_start >= _CPU_SECONDS)

    def hold(self, now: float, cpu: float) -> None:
        """The job is held. No window may span that time."""
        self._close_steps(now)
        self._stepless[-1].end = min(self._stepless[-1].end, now)
        self._switch(False)

    def _close_steps(self, now: float) -> None:
        if window := self._open_steps():
            window.end = now

    def excuse(self, cpu: float) -> None:
        """The time since the last step went on compiling, which makes few events."""
        if window := self._open_steps():
            window.cpu_start += cpu - self._last_step_cpu
        self._last_step_cpu = cpu

    def tick(self, now: float, cpu: float) -> None:
        if window := self._open_steps():
            if cpu - window.cpu_start > _MOST_CPU_SECONDS:
                window.end, self._is_settled, self._too_long = now, True, window
            elif cpu - self._last_step_cpu > max(_CPU_SECONDS, 3 * self._pace):
                window.end, self._is_settled = now, len(window.steps) > WARM_UP
        last, taken = self._stepless[-1], len(self._stepless)
        if last.is_open:
            if cpu - last.cpu_start > _STEPLESS_CPU_SECONDS or now - last.start > _STEPLESS_SECONDS:
                last.end = now
        elif taken < len(_AGES) and now - self.began >= _AGES[taken]:  # noqa: SIM102
            if not (self._with_steps() or self._too_long) and self._switch(True):
                self._stepless.append(Window(now, cpu))
        if not self._stepless[-1].is_open and not self._open_steps():
            self._switch(False)

    def result(self, now: float, ending: Ending) -> Window:
        """The best window, when the cell has ended."""
        if found := self._with_steps():
            window = max(found, key=lambda window: len(window.steps))
            skipped = 0 if self._seconds else min(WARM_UP - 1, len(window.steps) - 2)
            steps = window.steps[skipped:]
            first = 1 if self._seconds else window.first_step + skipped
            return Window(steps[0], 0, steps[-1], steps=steps, first_step=first)
        if self._too_long:  # Part of one step.
            return replace(self._too_long, steps=[])
        *earlier, last = self._stepless
        if last.is_open and earlier and now - last.start < _STEPLESS_CPU_SECONDS / 2:
            return earlier[-1]
        return replace(last, end=now, ending=ending) if last.is_open else last

    def _open_steps(self) -> Window | None:
        return next((window for window in self._stepped if window.is_open), None)

    def _with_steps(self) -> list[Window]:
        return [window for window in self._stepped if len(window.steps) > 1]
