"""Follows the notebook's code from one call of the pool to the next.

Looking at a value cannot show a write that leaves it as it was, such as `history.clear()` on a list
that only the ranks filled, or `total = 0` once more. The source can. So at each call the trail
notes where the notebook's frames are, and reads the steps that lie between there and the last call.
Nothing is traced, so the notebook's code runs at its full speed.
"""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import itertools
import sys
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from types import CodeType, FrameType, TracebackType
from typing import Any

from nbdist.names import paths, steps
from nbdist.names.effects import Effects
from nbdist.names.resolving import LOOPED
from nbdist.names.steps import END, START, Block, Point, Program
from nbdist.wire.objects import ATOMS


@dataclass(eq=False)
class Place:
    """Where one frame is."""

    run: object  # The same for as long as that call of a function, or that cell, goes on.
    program: Program | None
    point: Point
    counters: dict[Block, Any]


class Trail:
    def __init__(self, effects: Effects, namespace: dict[str, Any]) -> None:
        self._effects = effects
        self._namespace = namespace
        self._places: list[Place] = []
        self._has_raised = False  # The last call did.

    def call_raised(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._has_raised = True

    def at_call(self) -> None:
        """The notebook's code is calling the pool."""
        if threading.current_thread() is threading.main_thread():
            frames: list[tuple[FrameType, int, int]] = []
            callee, namespace = sys._getframe(), self._namespace
            while (frame := callee.f_back) is not None:
                if frame.f_globals is namespace:
                    frames += [] if frames else [(callee, 0, 0)]
                    frames.append((frame, frame.f_lasti, frame.f_lineno))
                callee = frame
            self._move(frames[::-1])

    def finish(self) -> None:
        """Whatever code made the last call has ended."""
        self._has_raised = self._has_raised and bool(self._places)
        if self._places:
            self._move([])

    def cell_ended(self, source: str, traceback: TracebackType | None) -> None:
        """`traceback` is that of the error which ended it."""
        frames = []
        while traceback is not None:
            frames.append((traceback.tb_frame, traceback.tb_lasti, traceback.tb_lineno))
            traceback = traceback.tb_next
        if frames or self._places:
            last_call = {place.run: place.point for place in self._places}
            for place, frame in zip(*self._move(frames), strict=True):
                if place.program:
                    since = last_call.get(place.run, START)
                    rounds = paths.earlier_rounds(place.program, place.point, since)
                    self._effects.apply(place.program, rounds, frame)
        else:
            self.read(source)
        self._places = []

    def function_ended(self, frame: FrameType) -> None:
        """It ran between two cells, and made no call."""
        code, offset = frame.f_code, frame.f_lasti
        has_returned = dis.opname[code.co_code[offset]].startswith("RETURN")
        point = END if has_returned else _point(frame, offset, frame.f_lineno)
        self._apply(steps.program_of_function(code), START, point, frame)

    def read(self, source: str) -> None:
        """All of it ran, and made no call."""
        program = steps.program_of_source(source)
        for part in filter(None, [program, program.timed]):
            self._effects.apply(part, paths.between(part, START, END))

    def _move(self, stack: list[tuple[FrameType, int, int]]) -> tuple[list[Place], list[FrameType]]:
        """`stack` has the outermost frame first, each with its instruction and its line."""
        old, (places, frames) = self._places, self._locate(stack)
        self._places = places
        pairs = zip(old, places, strict=False)
        common = sum(1 for _ in itertools.takewhile(lambda p: p[0].run is p[1].run, pairs))
        unwound = _unwound(old) if self._has_raised else ()
        self._has_raised = False
        for place in reversed(old[common:]):
            self._apply(place.program, place.point, END, raised=place in unwound)
        if common:
            was, now, frame = old[common - 1], places[common - 1], frames[common - 1]
            rounds, raised = _rounds(was, now, frame), was in unwound and _catches(was)
            self._apply(now.program, was.point, now.point, frame, rounds, raised=raised)
        for place, frame in zip(places[common:], frames[common:], strict=True):
            self._apply(place.program, START, place.point, frame)
        return places, frames

    def _apply(
        self,
        program: Program | None,
        first: Point,
        second: Point,
        frame: FrameType | None = None,
        rounds: Iterable[tuple[Block, bool]] = (),
        *,
        raised: bool = False,
    ) -> None:
        if program is not None:
            ran = paths.between(program, first, second, tuple(rounds))
            ran = paths.after_error(program, first, ran) if raised else ran
            self._effects.apply(program, ran, frame)

    def _locate(
        self, stack: list[tuple[FrameType, int, int]]
    ) -> tuple[list[Place], list[FrameType]]:
        """The notebook's frames, and the one that the last of them called.

        While that one lasts, a library may call the pool many times with no notebook code between.
        """
        places: list[Place] = []
        frames: list[FrameType] = []
        callee = None
        for frame, offset, line in stack:
            program = self._program(frame, places) if frame.f_globals is self._namespace else None
            if program is None:
                callee = callee or frame
                continue
            point, callee = _point(frame, offset, line), None
            # IPython runs each statement of a cell in a frame of its own.
            run = program if frame.f_code.co_name.startswith("<") else _tag(frame)
            places.append(Place(run, program, point, _counters(program, point, frame)))
            frames.append(frame)
        if places and callee:
            places.append(Place(_tag(callee), None, START, {}))
            frames.append(callee)
        return places, frames

    def _program(self, frame: FrameType, outer: list[Place]) -> Program | None:
        code = frame.f_code
        if code.co_filename.startswith("<timed") and code.co_name == "<module>" and outer:
            return outer[-1].program and outer[-1].program.timed
        return steps.program_of(code, code.co_filename)


def _unwound(places: list[Place]) -> list[Place]:
    """Those that an error of the call passed through, up to the one that caught it.

    If none can, the cell has ended there, or a library has caught it.
    """
    notebooks = [place for place in reversed(places) if place.program]
    for count, place in enumerate(notebooks, 1):
        if _catches(place):
            return notebooks[:count]
    return notebooks[:-1][:1]


def _catches(place: Place) -> bool:
    blocks = place.program.blocks if place.program else ()
    return any(block.catches and place.point in block for block in blocks)


def _tag(frame: FrameType) -> object:
    """A frame's address passes to the next call, and holding the frame would keep its variables.

    Python calls `f_trace` only under a debugger, and then it is the debugger's.
    """
    if frame.f_trace is None:
        frame.f_trace = lambda *_: None
    return frame.f_trace


def _point(frame: FrameType, offset: int, line: int) -> Point:
    """The end of the expression that the frame is evaluating."""
    if sys.version_info >= (3, 11):
        last_line, column = _end(frame.f_code, line, offset)
    else:
        from nbdist.wire.columns import end_of_expression

        last_line, column = end_of_expression(frame, offset, line)
    return (last_line, column) if last_line and column else (line, 0)


@functools.lru_cache(maxsize=1024)
def _end(code: CodeType, first_line: int, offset: int) -> tuple[int | None, int | None]:
    return next(itertools.islice(code.co_positions(), offset // 2, None), (None,) * 4)[1::2]


def _counters(program: Program, point: Point, frame: FrameType) -> dict[Block, Any]:
    loops = [block for block in program.blocks if block.counter and point in block]
    names = [loop.counter for loop in loops]
    variables = frame.f_locals if loops else {}
    values = {loop: variables.get(loop.counter) for loop in loops if names.count(loop.counter) == 1}
    return {loop: _mark(value) for loop, value in values.items()}


def _rounds(was: Place, now: Place, frame: FrameType) -> Iterable[tuple[Block, bool]]:
    """Whether each loop went round. One that counts up and has not, may have begun again."""
    for loop, value in now.counters.items():
        before = was.counters.get(loop, value)
        if loop.counts_up and type(value) is type(before) is int:
            yield loop, value > before
        elif value != before:
            yield loop, True
        elif loop in was.counters and _has_distinct_items(loop.test, frame):
            yield loop, False


def _has_distinct_items(items: ast.expr | None, frame: FrameType) -> bool:
    found: Any = None
    if isinstance(items, ast.Name):
        found = frame.f_locals.get(items.id, frame.f_globals.get(items.id))
    elif isinstance(items, (ast.List, ast.Tuple)):
        with contextlib.suppress(ValueError, TypeError):
            found = ast.literal_eval(items)
    if type(found) not in (list, tuple) or len(found) > LOOPED:
        return False
    firsts = (item[0] if type(item) is tuple and item else item for item in found)
    return len(set(map(_mark, firsts))) == len(found)


def _mark(value: Any) -> Any:
    return value if type(value) in ATOMS else (id(value),)
