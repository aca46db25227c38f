"""Which variable a plain name means, when the running functions have several of that name.

A helper's argument or an inner loop may be called `step` too. So a value goes back to the function
that had it, and to those that it is passed to. If that function has returned, it goes to the
variable that the call was made with. Whatever is only a guess gets a note.
"""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from nbdist.engine.snapshots import statements

Variables = dict[str, Any]

_GLOBAL = ""
_SCALARS = (int, float, bool, str, type(None))  # Unrelated variables may share one.
_ANOTHER = (
    "`{name}` in {function}() is not the variable that was saved, and stays as it is. If it should "
    "go back, pass it to that function as an argument"
)
_TWO = "`{name}` is now {chosen}. At the snapshot, {function}() had {inner} and its caller {outer}"
_RENAMED = "`{name}` of {function}() was its caller's `{own}`. The caller's `{name}` stays as it is"
_LEFT = "`{name}`{value} was a variable of {function}(), which is not running. "
_NOW_GLOBAL = "Only the global `{name}` now has it. To have it in that function, roll back there"
_NOWHERE = "The `{name}` outside it is another, which stays as it is unless `only` names it"
_IN_A_FOR = (
    "the `for` loop over `{name}` does not go back, so the steps that were undone are not made "
    "again. A `while` loop would go on from the restored value"
)
_IN_A_SUM = (
    "`{name}` does not go back, since the statement that adds to it has read it already. Add to it "
    "on a line of its own"
)
_ANOTHER_LINE = (
    "the job goes on from between two steps, and not from the line that took the snapshot. If "
    "`{name}` is counted between the two, it is off by one"
)


class Binding(NamedTuple):
    """A variable at the snapshot. The last is the one that was saved, and the rest its callers'."""

    function: str
    name: str
    number: float | None = None  # None if it has the saved value, or cannot be kept.
    is_linked: bool = True  # The call was made with it, or gives it the result.
    is_kept: bool = True  # It can go back to what it had.
    is_incidental: bool = False  # The variable of a `for` loop, which the user may not have meant.
    is_meant: bool = False  # Its function's own, which asked for it. Callers' are then others.
    is_held: bool = False  # A job was held for the snapshot.


class Place(NamedTuple):
    home: Variables
    name: str
    value: Any


_Slots = dict[tuple[str, str], Any]  # Values, by function and variable. The outermost comes first.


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

    @property
    def homes(self) -> list[Variables]:
        """The globals, then each function's locals."""
        return list(self._homes.values())

    def arguments(self) -> Iterator[tuple[Variables, str]]:
        for frame, own in self._functions.items():
            yield from ((own, name) for name in inspect.getargs(frame.f_code).args if name in own)

    def bindings(self, name: str) -> tuple[Binding, ...]:
        """Of the innermost variable of this name."""
        return self._bindings(name, self._having(name)[-1])

    def follow(self, bindings: Sequence[Binding]) -> tuple[Any, tuple[Binding, ...]] | None:
        """The value and bindings that a saved variable has by now, if its function is running."""
        if slots := self._inherited(None, bindings)[0]:
            function, name = next(reversed(self._passed_on(bindings[-1].name, slots, ())[0]))
            if name in self._homes[function]:
                return self._homes[function][name], self._bindings(name, function)
        return None

    def _having(self, name: str) -> list[str]:
        """The globals in any case."""
        return [label for label, home in self._homes.items() if name in home or label == _GLOBAL]

    def _bindings(self, name: str, function: str) -> tuple[Binding, ...]:
        value, having = self._homes[function][name], self._having(name)
        outer = [label for label in having[: having.index(function)] if name in self._homes[label]]
        is_held, links = bool(self._held), self._links(name, function, value)
        in_a_loop = self._loops_over(name, function, self._held or self._frames)
        # Unless this cell sets it, a hidden global is from an earlier one.
        sets_global = any(name in _globals_set(frame.f_code) for frame in self._frames)
        found = []
        for label in self._homes:
            if label in links or label in outer:
                variable = links.get(label, name)
                own = self._homes[label].get(variable, value)
                number = own if own is not value and type(own) in (int, float) else None
                may_be_meant = (is_held or in_a_loop) and (sets_global or label != _GLOBAL)
                is_kept = (own is value or number is not None) and (label in links or may_be_meant)
                found.append(Binding(label, variable, number, label in links, is_kept))
        is_meant = not (is_held or self._is_argument(name, function))
        saved = Binding(function, name, is_incidental=in_a_loop, is_meant=is_meant, is_held=is_held)
        return (*found, saved)

    def _links(self, name: str, function: str, value: Any) -> dict[str, str]:
        """By caller, its variable for this one."""
        frames = [frame for frame in self._frames if self._label(frame) == function]
        if function == _GLOBAL or not frames:
            return {}
        links, callee = {}, frames[-1].f_code
        for frame in reversed(self._frames[: self._frames.index(frames[-1])]):
            is_enclosing = name in callee.co_freevars and self._owner(frame, name) != _GLOBAL
            given = statements.passed_as(frame, callee, name)
            if given and self._homes[self._owner(frame, given)].get(given) is value:
                name = given
            elif not (statements.mentions(frame, name) or is_enclosing):
                continue  # It may be a decorator.
            links[self._owner(frame, name)], callee = name, frame.f_code
        links.pop(function, None)
        return links

    def places(
        self,
        name: str,
        value: Any,
        bindings: Sequence[Binding],
        models: Collection[str],
        *,
        is_named: bool,
    ) -> tuple[list[Place], list[str]]:
        """Where each saved value goes, and notes. `models` has the variables of restored ones."""
        slots, notes = self._inherited(value, bindings)
        if not slots:
            slots, notes = self._orphaned(name, value, bindings, is_named=is_named)
        if not slots:
            return [], notes
        slots, more = self._passed_on(name, slots, models)
        (function, variable), then = next(iter(slots.items()))
        now = self._homes[function].get(variable)
        if not (type(now) is type(then) is int and now == then):
            more += self._undone_by_the_code(variable, function)
            is_elsewhere = self._held and not bindings[-1].is_held and type(then) is int
            more += [_ANOTHER_LINE.format(name=variable)] if is_elsewhere else []
        places = [Place(self._homes[label], key, own) for (label, key), own in slots.items()]
        callers = [Place(*own, then) for own in self._passed_from(variable, function)]
        return callers + places, notes + more

    def _inherited(self, value: Any, bindings: Sequence[Binding]) -> tuple[_Slots, list[str]]:
        """For those of the snapshot's functions that are running."""
        *callers, last = bindings
        running = [own for own in callers if own.function in self._homes]
        slots = {
            own[:2]: value if own.number is None else own.number for own in running if own.is_kept
        }
        if last.function in self._homes:
            return ({} if last.is_meant else slots) | {last[:2]: value}, []
        heirs = [own for own in running if own.is_linked or (own.is_kept and last.is_incidental)]
        if not heirs:
            return {}, []
        heir = heirs[-1]
        keeps_own = heir.is_kept and last.is_incidental and (last.is_held or not heir.is_linked)
        slots[heir[:2]] = chosen = slots[heir[:2]] if keeps_own else value
        if heir.name != last.name and last.name in self._homes[heir.function]:
            return slots, [_RENAMED.format(name=last.name, function=last.function, own=heir.name)]
        if heir.number is None or type(value) not in (int, float) or value == heir.number:
            return slots, []
        words = {"chosen": chosen, "function": last.function, "inner": value, "outer": heir.number}
        return slots, [_TWO.format(name=heir.name, **words)]

    def _orphaned(
        self, name: str, value: Any, bindings: Sequence[Binding], *, is_named: bool
    ) -> tuple[_Slots, list[str]]:
        """Its function has returned, and no caller took it."""
        inner = self._having(name)[-1]
        is_free = is_named or all(own.function != inner for own in bindings)
        slots = {(inner, name): value} if is_free else {}
        if is_free and inner != _GLOBAL:
            return slots, []
        shown = f", with {value}," if type(value) in (int, float) else ""
        text = _LEFT + (_NOW_GLOBAL if is_free else _NOWHERE)
        return slots, [text.format(name=name, value=shown, function=bindings[-1].function)]

    def _passed_on(
        self, name: str, slots: _Slots, models: Collection[str]
    ) -> tuple[_Slots, list[str]]:
        """Adds the variables of this name in the functions that have been called since."""
        (function, variable), then = next(reversed(slots.items()))
        labels, now, notes = list(self._homes), self._homes[function].get(variable), []
        for label in labels[labels.index(function) + 1 :]:
            home = self._homes[label]
            if name not in home or self._loops_over(name, label, self._frames):
                continue
            is_alike = type(home[name]) in (type(now), type(then))
            if any(model in home and not self._is_argument(model, label) for model in models):
                slots = {(label, name): then}  # It belongs with the model that was built there.
            elif home[name] is now or (is_alike and self._is_argument(name, label)):
                slots[label, name] = then
            else:
                notes.append(_ANOTHER.format(name=name, function=label))
        return slots, notes

    def _passed_from(self, name: str, function: str) -> Iterator[tuple[Variables, str]]:
        """The callers' variables that are this function's argument."""
        if not self._is_argument(name, function):
            return
        labels, now = list(self._homes), self._homes[function].get(name)
        for label in labels[: labels.index(function)]:
            for other, own in (home := self._homes[label]).items():
                if own is now and (other == name or type(own) not in _SCALARS):
                    yield home, other

    def _undone_by_the_code(self, name: str, function: str) -> list[str]:
        frames = [frame for frame in self._frames if self._owner(frame, name) == function]
        checks = ((statements.loops_over, _IN_A_FOR), (statements.adds_to, _IN_A_SUM))
        return [
            text.format(name=name) for check, text in checks if any(check(f, name) for f in frames)
        ]

    def _is_argument(self, name: str, function: str) -> bool:
        codes = (frame.f_code for frame in self._functions if self._label(frame) == function)
        return any(name in inspect.getargs(code).args for code in codes)

    def _label(self, frame: FrameType) -> str:
        name: str = getattr(frame.f_code, "co_qualname", frame.f_code.co_name)
        return name if frame in self._functions else _GLOBAL

    def _owner(self, frame: FrameType, name: str) -> str:
        """Whose variable the name is in this frame's code."""
        code = frame.f_code
        is_local = name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
        return self._label(frame) if is_local else _GLOBAL

    def _loops_over(self, name: str, function: str, frames: Collection[FrameType]) -> bool:
        own = (frame for frame in frames if self._label(frame) == function)
        return any(statements.loops_over(frame, name) for frame in own)


@functools.lru_cache
def _globals_set(code: CodeType) -> set[str]:
    stores = ("STORE_NAME", "STORE_GLOBAL")
    return {step.argval for step in dis.get_instructions(code) if step.opname in stores}
