"""Which variable a plain name means, when the running functions have several of that name.

A helper's argument or an inner loop may be called `step` too, so a value goes back to the function
that had it.
"""

from __future__ import annotations

import ast
import dis
import functools
import linecache
from collections.abc import Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

Variables = dict[str, Any]
# By the function's name, outermost first: its own number, or None if it has the saved value.
Bindings = tuple[tuple[str, float | None], ...]

_GLOBAL = ""
_ANOTHER = "`{name}` in {function}() is not the variable that was saved, and stays as it is"
_IN_A_FOR = (
    "the `for` loop over `{name}` does not go back, so the steps that were undone are not made "
    "again. A `while` loop would go on from the restored value"
)


class Stack:
    def __init__(
        self,
        namespace: Variables,
        frames: Sequence[FrameType] = (),
        functions: Mapping[FrameType, Variables] | None = None,
    ) -> None:
        """`frames` are the user's, outermost first, and `functions` has their locals."""
        self._frames = frames
        self._functions = functions or {}
        self._homes = {_GLOBAL: namespace}
        for frame, own in self._functions.items():
            self._homes.pop(frame.f_code.co_name, None)  # In a recursion, the innermost counts.
            self._homes[frame.f_code.co_name] = own

    def bindings(self, name: str, value: Any) -> Bindings:
        """A global that a local hides is left from an earlier cell, unless this one sets it."""
        found = {label: home[name] for label, home in self._homes.items() if name in home}
        if len(found) > 1 and not any(name in _globals_set(f.f_code) for f in self._frames):
            found.pop(_GLOBAL, None)
        return tuple(
            (label, None if own is value else own)
            for label, own in found.items()
            if own is value or type(own) in (int, float)
        )

    def places(
        self, name: str, value: Any, bindings: Bindings
    ) -> tuple[list[tuple[Variables, Any]], list[str]]:
        """Where each saved value goes, and notes. Empty if none of those functions is running."""
        homes = self._homes
        saved = {label: value if n is None else n for label, n in bindings if label in homes}
        if not saved:
            return [], []
        (outer, then), notes = next(iter(saved.items())), []
        now = homes[outer].get(name)
        inner = next((label for label in reversed(homes) if name in homes[label]), outer)
        if inner not in saved and inner != _GLOBAL:
            if homes[inner][name] is now:  # It was passed on.
                saved[inner] = then
            elif not self._loops_over(name, inner):
                notes.append(_ANOTHER.format(name=name, function=inner))
        if self._loops_over(name, outer) and not (type(now) is type(then) is int and now == then):
            notes.append(_IN_A_FOR.format(name=name))
        return [(homes[label], own) for label, own in saved.items()], notes

    def _loops_over(self, name: str, label: str) -> bool:
        return any(
            name in names and frame.f_lineno in lines
            for frame in self._frames
            if label == (frame.f_code.co_name if frame in self._functions else _GLOBAL)
            for names, lines in _loops("".join(linecache.getlines(frame.f_code.co_filename)))
        )


@functools.lru_cache
def _globals_set(code: CodeType) -> set[str]:
    stores = ("STORE_NAME", "STORE_GLOBAL")
    return {step.argval for step in dis.get_instructions(code) if step.opname in stores}


@functools.lru_cache(maxsize=16)
def _loops(source: str) -> list[tuple[set[str], range]]:
    """The variables and the lines of each `for` loop."""
    from IPython.core.inputtransformer2 import TransformerManager

    try:
        tree = ast.parse(TransformerManager().transform_cell(f"pass\n{source}"))
    except SyntaxError:
        return []
    return [  # The `pass` kept blank lines at the start, and moved all down by one.
        (
            {node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name)},
            range(loop.lineno - 1, loop.body[-1].end_lineno or 0),
        )
        for loop in ast.walk(tree)
        if isinstance(loop, ast.For)
    ]
