"""Which of a program's steps ran between two points."""

from __future__ import annotations

import ast
import functools

from nbdist.names.steps import END, RESUMED, UNKNOWN, Block, Point, Program, Step, end_of

Ran = list[tuple[Step, tuple[Block, ...]]]  # Each with the blocks that it may not have entered.


@functools.lru_cache(maxsize=512)
def between(
    program: Program, first: Point, second: Point, rounds: tuple[tuple[Block, bool], ...] = ()
) -> Ran:
    """The steps since the code was at `first`.

    The code calls the pool at both points, and did not in between. `rounds` says of some of the
    loops around both points whether they went round.
    """
    went_round = dict(rounds)
    before = [block for block in program.blocks if first in block]
    now = [block for block in program.blocks if second in block]
    loops = [block for block in before if block.loop and block in now]
    unsure = [loop for loop in loops if loop not in went_round]
    wrapped = next((loop for loop in loops if went_round.get(loop)), None)
    if wrapped is None and second <= first:
        if not unsure:
            return []
        wrapped = unsure[-1]
    if wrapped is not None:
        unsure = [loop for loop in unsure if loop.start < wrapped.start]
    elif unsure and now[-1] is unsure[-1]:  # It could not go round without passing `second`.
        unsure.pop()
    # A loop may also have gone round without reaching a call that is under a condition.
    for blocks in (before, now):
        if blocks and not blocks[-1].loop:
            unsure += [b for b in blocks if b.loop and (b is wrapped or b not in loops)]
    steps = [
        step
        for step in program.steps
        if not (isinstance(step.node, ast.Call) and _is_at(step.node, (first, second)))
    ]
    found: Ran = []
    for start, end in (
        [(first, wrapped.end), (wrapped.start, second)] if wrapped else [(first, second)]
    ):
        entered = [b for b in before if start in b] + [b for b in now if end in b]
        for step in steps:
            if not start <= step.end <= end or (step.end == second and end is second):
                continue
            if wrapped and wrapped not in step.blocks:
                found += [(step, (RESUMED,))] * isinstance(step.node, ast.Call)
            else:
                doubts = tuple(block for block in step.blocks if block not in entered)
                found.append((step, (*doubts, *[UNKNOWN] * _may_skip(program, step, start, end))))
    met = {step for step, _ in found}
    return found + [
        (step, (UNKNOWN,))
        for step in steps
        if step not in met and any(loop in step.blocks for loop in unsure)
    ]


def after_error(program: Program, point: Point, ran: Ran) -> Ran:
    """Those of these steps that an error at `point` did not skip. They start there."""
    catcher = next((b for b in reversed(program.blocks) if b.catches and point in b), None)
    kept: Ran = []
    for index, (step, doubts) in enumerate(ran):
        if step.end < point or (catcher and catcher not in step.blocks):
            return kept + ran[index:]
        point = step.end
        if any(block.follows for block in step.blocks):
            kept.append((step, doubts))
    return kept


def earlier_rounds(program: Program, point: Point, since: Point) -> Ran:
    """What may have run of the loops that an error at `point` ended, and that began `since`."""
    loops = {
        block for block in program.blocks if block.loop and point in block and since not in block
    }
    return [(step, (UNKNOWN,)) for step in program.steps if loops.intersection(step.blocks)]


def _is_at(call: ast.Call, points: tuple[Point, ...]) -> bool:
    """Before Python 3.11, a point has only its line."""
    lines = range(call.lineno, end_of(call)[0] + 1)
    return any(point == end_of(call) or (not point[1] and point[0] in lines) for point in points)


def _may_skip(program: Program, step: Step, start: Point, end: Point) -> bool:
    """Whether a `return`, `break` or `continue` on the way can jump over it."""
    tries = [block.follows for block in step.blocks if block.follows]
    return any(
        end == END if loop is None else loop in step.blocks and end >= loop.end
        for point, loop in program.exits
        if start < point < step.end and not any(point in part for part in tries)
    )
