"""What the source says of the statement that a frame is running."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import sys
from collections.abc import Iterable
from types import CodeType, FrameType

Part = ast.stmt | ast.expr


def mentions(frame: FrameType, name: str) -> bool:
    return name in _names(_running(frame))


def adds_to(frame: FrameType, name: str) -> bool:
    """Python has then read the old value already."""
    targets = (node.target for node in _running(frame) if isinstance(node, ast.AugAssign))
    return any(isinstance(target, ast.Name) and target.id == name for target in targets)


def passed_as(frame: FrameType, callee: CodeType, parameter: str) -> str | None:
    """The variable that it gives the callee for this parameter."""
    nodes = (node for part in _running(frame) for node in ast.walk(part))
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if getattr(call.func, "attr", getattr(call.func, "id", "")) != callee.co_name:
            continue
        parameters, given = inspect.getargs(callee).args, call.args
        if isinstance(call.func, ast.Attribute) and parameters[:1] == ["self"]:
            given = [call.func.value, *given]
        values = dict(zip(parameters, given, strict=False))
        values |= {str(keyword.arg): keyword.value for keyword in call.keywords}
        if isinstance(value := values.get(parameter), ast.Name):
            return value.id
    return None


def loops_over(frame: FrameType, name: str) -> bool:
    """Whether a `for` loop will give the variable its next value."""
    return any(name in names and frame.f_lineno in lines for names, lines in _loops(_source(frame)))


def _source(frame: FrameType) -> str:
    return "".join(linecache.getlines(frame.f_code.co_filename))


def _running(frame: FrameType) -> list[Part]:
    found = _on_line(_source(frame), frame.f_lineno)
    if len(found) < 2:
        return found
    line, column = _end_of_call(frame)
    before = [part for part in found if _start(part) < (line or 0, column or 0)]
    return sorted(before, key=_start)[-1:]


def _end_of_call(frame: FrameType) -> tuple[int | None, int | None]:
    if sys.version_info < (3, 11):  # Its code has no columns.
        from nbdist.wire.columns import end_of_expression

        return end_of_expression(frame, frame.f_lasti, frame.f_lineno)
    _, line, _, column = list(frame.f_code.co_positions())[frame.f_lasti // 2]
    return line, column


def _start(part: Part) -> tuple[int, int]:
    return part.lineno, part.col_offset


@functools.lru_cache
def _on_line(source: str, line: int) -> list[Part]:
    """The simple statements there, and the heads of compound ones."""
    found: list[Part] = []
    for node in ast.walk(_parsed(source)):
        if isinstance(node, ast.stmt):
            heads = (own for own in ast.iter_child_nodes(node) if isinstance(own, ast.expr))
            parts: Iterable[Part] = heads if hasattr(node, "body") else [node]
            found += [part for part in parts if part.lineno <= line <= (part.end_lineno or 0)]
    return found


@functools.lru_cache(maxsize=16)
def _parsed(source: str) -> ast.AST:
    from IPython.core.inputtransformer2 import TransformerManager

    try:  # Without the `pass`, blank lines at the start would go.
        tree = ast.parse(TransformerManager().transform_cell(f"pass\n{source}"))
    except SyntaxError:
        return ast.parse("")
    return ast.increment_lineno(tree, -1)


@functools.lru_cache(maxsize=16)
def _loops(source: str) -> list[tuple[set[str], set[int]]]:
    """The variables of each `for` loop, and the lines after which it goes on."""
    found = []
    for loop in ast.walk(_parsed(source)):
        if isinstance(loop, ast.For):
            exits = (n for n in ast.walk(loop) if isinstance(n, (ast.If, ast.ExceptHandler)))
            left = (_lines(n) for n in exits if isinstance(n.body[-1], (ast.Break, ast.Return)))
            found.append((_names([loop.target]), _lines(loop).difference(*left)))
    return found


def _names(parts: Iterable[ast.AST]) -> set[str]:
    return {node.id for part in parts for node in ast.walk(part) if isinstance(node, ast.Name)}


def _lines(node: ast.For | ast.If | ast.ExceptHandler) -> set[int]:
    return set(range(node.lineno, (node.body[-1].end_lineno or 0) + 1))
