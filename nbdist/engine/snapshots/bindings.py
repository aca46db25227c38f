"""Which variable a plain name means, when the running functions have several of that name.

A helper's argument or an inner loop may be called `step` too. So each function's value goes back to
that function, and the value of one that has returned goes to its caller.
"""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import linecache
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

Variables = dict[str, Any]

_GLOBAL = ""
_SCALARS = (int, float, bool, str, type(None))  # Unrelated variables may share one.
_ANOTHER = "`{name}` in {function}() is not the variable that was saved, and stays as it is"
_TWO = "`{name}` is now {chosen}. At the snapshot, {function}() had {inner} and its caller {outer}"
_IN_A_FOR = (
    "the `for` loop over `{name}` does not go back, so the steps that were undone are not made "
    "again. A `while` loop would go on from the restored value"
)


class Binding(NamedTuple):
    function: str
    number: float | None  # None if it has the saved value.
    is_incidental: bool  # A job was held in a loop over it, which the user may not have meant.
    is_meant: bool  # Its function's own, which asked for it. A caller's is then another variable.


class Place(NamedTuple):
    home: Variables
    name: str
    value: Any


class Stack:
    def __init__(
        self,
        namespace: Variables,
        frames: Sequence[FrameType] = (),
        functions: Mapping[FrameType, Variables] | None = None,
        held: Collection[FrameType] = (),
    ) -> None:
        """`frames` are the user's, outermost first, and `functions` has their locals."""
        self._frames = frames
        self._held = held
        self._functions = functions or {}
        self._homes = {_GLOBAL: namespace}
        for frame, own in self._functions.items():
            self._homes.pop(self._label(frame), None)  # In a recursion, the innermost counts.
            self._homes[self._label(frame)] = own

    def bindings(self, name: str, value: Any) -> tuple[Binding, ...]:
        """Outermost first. A hidden global is from an earlier cell, unless this one sets it."""
        found = {label: home[name] for label, home in self._homes.items() if name in home}
        if len(found) > 1 and not any(name in _globals_set(f.f_code) for f in self._frames):
            found.pop(_GLOBAL, None)
        return tuple(
            Binding(
                label,
                None if own is value else own,
                self._loops_over(name, label, self._held),
                not (self._held or self._is_argument(name, label)),
            )
            for label, own in found.items()
            if own is value or type(own) in (int, float)
        )

    def places(
        self, name: str, value: Any, bindings: Sequence[Binding]
    ) -> tuple[list[Place], list[str]]:
        """Where each saved value goes, and notes."""
        homes = self._homes
        inner = next((label for label in reversed(homes) if name in homes[label]), _GLOBAL)
        saved, notes = self._inherited(name, value, bindings)
        saved = saved or {inner: value}
        outer, then = next(iter(saved.items()))
        now = homes[outer].get(name)
        if inner not in (*saved, _GLOBAL):
            if homes[inner][name] is now:  # It was passed on.
                saved[inner] = then
            elif not self._loops_over(name, inner, self._frames):
                notes.append(_ANOTHER.format(name=name, function=inner))
        is_unmoved = type(now) is type(then) is int and now == then
        if self._loops_over(name, outer, self._frames) and not is_unmoved:
            notes.append(_IN_A_FOR.format(name=name))
        places = [Place(homes[label], name, own) for label, own in saved.items()]
        return [*(Place(*own, then) for own in self._passed_from(name, outer)), *places], notes

    def _inherited(
        self, name: str, value: Any, bindings: Sequence[Binding]
    ) -> tuple[dict[str, Any], list[str]]:
        """The value for each of these functions that is running."""
        values = {own.function: value if own.number is None else own.number for own in bindings}
        saved = {label: own for label, own in values.items() if label in self._homes}
        if not saved:
            return saved, []
        if (last := bindings[-1]).function in saved:
            return {last.function: value} if last.is_meant else saved, []
        heir = next(reversed(saved))
        outer, inner = saved[heir], values[last.function]
        saved[heir] = chosen = outer if last.is_incidental else inner
        if type(inner) not in (int, float) or inner == outer:
            return saved, []
        words = {"chosen": chosen, "function": last.function, "inner": inner, "outer": outer}
        return saved, [_TWO.format(name=name, **words)]

    def _passed_from(self, name: str, function: str) -> Iterator[tuple[Variables, str]]:
        """The callers' variables that are this function's argument."""
        if not self._is_argument(name, function):
            return
        labels, now = list(self._homes), self._homes[function].get(name)
        for label in labels[: labels.index(function)]:
            for other, own in (home := self._homes[label]).items():
                if own is now and (other == name or type(own) not in _SCALARS):
                    yield home, other

    def _is_argument(self, name: str, function: str) -> bool:
        codes = (frame.f_code for frame in self._functions if self._label(frame) == function)
        return any(name in inspect.getargs(code).args for code in codes)

    def _label(self, frame: FrameType) -> str:
        name: str = getattr(frame.f_code, "co_qualname", frame.f_code.co_name)
        return name if frame in self._functions else _GLOBAL

    def _loops_over(self, name: str, label: str, frames: Collection[FrameType]) -> bool:
        return any(
            name in names and frame.f_lineno in lines
            for frame in frames
            if self._label(frame) == label
            for names, lines in _loops("".join(linecache.getlines(frame.f_code.co_filename)))
        )


@functools.lru_cache
def _globals_set(code: CodeType) -> set[str]:
    stores = ("STORE_NAME", "STORE_GLOBAL")
    return {step.argval for step in dis.get_instructions(code) if step.opname in stores}


@functools.lru_cache(maxsize=16)
def _loops(source: str) -> list[tuple[set[str], set[int]]]:
    """The variables of each `for` loop, and the lines after which it goes on."""
    from IPython.core.inputtransformer2 import TransformerManager

    try:  # Without the `pass`, blank lines at the start would go.
        tree = ast.parse(TransformerManager().transform_cell(f"pass\n{source}"))
    except SyntaxError:
        return []
    found = []
    for loop in ast.walk(ast.increment_lineno(tree, -1)):
        if isinstance(loop, ast.For):
            names = {node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name)}
            exits = (n for n in ast.walk(loop) if isinstance(n, (ast.If, ast.ExceptHandler)))
            left = (_lines(n) for n in exits if isinstance(n.body[-1], (ast.Break, ast.Return)))
            found.append((names, _lines(loop).difference(*left)))
    return found


def _lines(node: ast.For | ast.If | ast.ExceptHandler) -> set[int]:
    return set(range(node.lineno, (node.body[-1].end_lineno or 0) + 1))
