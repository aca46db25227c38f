"""Where in its line a frame is, on Python 3.10, whose code has no columns."""

from __future__ import annotations

import ast
import dis
import functools
from operator import attrgetter
from types import FrameType, TracebackType
from typing import Any

import executing

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)


def end_of_expression(frame: FrameType, offset: int, line: int) -> tuple[int | None, int | None]:
    statements = executing.Source.for_frame(frame).statements_at_line(line)
    nodes: Any
    if dis.opname[frame.f_code.co_code[offset - 2]] == "GET_ITER":  # It calls a comprehension.
        inside = (node for statement in statements for node in ast.walk(statement))
        nodes = (n for n in inside if isinstance(n, _COMPREHENSIONS) and n.lineno == line)
    else:
        place = TracebackType(None, frame, offset, line)
        nodes = (_with_only(index).executing(place).node for index in range(len(statements)))
    found = set(filter(None, nodes))
    ends = [(node.end_lineno, node.end_col_offset) for node in found]
    return ends[0] if len(ends) == 1 else (None, None)


@functools.cache
def _with_only(index: int) -> type[executing.Source]:
    """In a cell, `executing` gives up on a line with several statements, as in `try: f()`."""

    def statements_at_line(source: Any, line: int) -> set[Any]:
        return {
            sorted(
                executing.Source.statements_at_line(source, line),
                key=attrgetter("lineno", "col_offset"),
            )[index]
        }

    return type("Source", (executing.Source,), {"statements_at_line": statements_at_line})
