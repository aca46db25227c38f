"""Runs a cell in the rank's namespace. Unlike IPython's own runner, it keeps no result alive."""

from __future__ import annotations
import __future__

import ast
import asyncio
import contextlib
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from nbdist.engine import profiling
from nbdist.wire import definitions
from nbdist.wire.codec import Namespace
from nbdist.wire.messages import Cell


def run_cell(cell: Cell, namespace: Namespace, *, is_wanted: bool) -> Any:
    """The value of the last expression if it `is_wanted`, or None."""
    definitions.remember_source(cell.filename, cell.source.splitlines(keepends=True))
    if not (is_wanted or "__main__" in cell.source):  # Making the tree takes longer than compiling.
        return _evaluate(cell.source, "exec", cell, namespace)
    # ast.parse would add its own frame to a SyntaxError.
    tree: Any = compile(cell.source, cell.filename, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    last = tree.body[-1] if tree.body else None
    if isinstance(last, ast.If) and ast.unparse(last.test) == "__name__ == '__main__'":
        tree.body.pop()
        _evaluate(tree, "exec", cell, namespace)
        with clean_exit():  # A pasted script may end with sys.exit(main()).
            _evaluate(ast.Module([last], []), "exec", cell, namespace)
        return None
    if not isinstance(last, ast.Expr):
        return _evaluate(tree, "exec", cell, namespace)
    tree.body.pop()
    if tree.body:
        _evaluate(tree, "exec", cell, namespace)
    return _evaluate(ast.Expression(last.value), "eval", cell, namespace)


@contextlib.contextmanager
def clean_exit() -> Iterator[None]:
    """A script that exits with status 0 has not failed."""
    try:
        yield
    except SystemExit as error:
        if error.code:
            raise


def _evaluate(tree: Any, mode: str, cell: Cell, namespace: Namespace) -> Any:
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT | cell.futures
    if namespace.get("annotations") is __future__.annotations:  # As in IPython, it stays in force.
        flags |= __future__.annotations.compiler_flag
    code = compile(tree, cell.filename, mode, flags, dont_inherit=True)
    with profiling.recording(cell.profile):
        return _execute(code, namespace)


def _execute(code: CodeType, namespace: Namespace) -> Any:
    result = eval(code, namespace)
    if not code.co_flags & inspect.CO_COROUTINE:
        return result
    task = _loop().create_task(result)
    try:
        return _loop().run_until_complete(task)
    finally:
        task.cancel()  # After an interrupt, it must not wake up in a later cell.


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()
